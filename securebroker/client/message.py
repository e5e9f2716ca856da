"""Messages as a program sends and receives them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..errors import ConfigError
from ..java import JavaValue, from_java
from ..logs import log, printable, quoted
from ..mqtt.extensions import MAX_REASON_CHARS, MAX_RETRY_AFTER_S
from ..mqtt.packets import Publish
from . import answers
from .answers import DONE, Answer, Label
from .arguments import require


class Message:
    """A message that a subscription received."""

    __slots__ = ("_answer", "_has_origin", "_label", "_packet", "_publish", "after_gap")

    def __init__(self, packet: Publish, answer: Callable[[Answer], None] | None, label: Label | None = None) -> None:
        self.after_gap = False
        """Messages may have been missed between the one before and this one."""
        self._packet = packet
        self._answer = answer
        self._label = label
        self._has_origin = False
        self._publish: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<Message {self.topic!r}: {self.payload[:60]!r}{'...' * (len(self.payload) > 60)}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as for another process, has the content. Only the original can be acknowledged."""
        return Message, (self._packet, None, self._label), (None, {"_has_origin": self._has_origin})

    @property
    def topic(self) -> str:
        return self._packet.topic

    @property
    def payload(self) -> bytes:
        return self._packet.payload

    @property
    def text(self) -> str:
        """The payload as UTF-8. Raises UnicodeDecodeError if it is not."""
        return self.payload.decode()

    def json(self) -> Any:
        """The payload as JSON. Raises ValueError if it is not."""
        return json.loads(self.payload)

    def java(self) -> JavaValue:
        """The payload as a serialised Java string or boxed primitive. Raises ValueError if it is not."""
        return from_java(self.payload)

    @property
    def qos(self) -> int:
        return self._packet.qos

    @property
    def retain(self) -> bool:
        """It is a topic's retained message, sent because the subscription was made; or see `retain_as_published`."""
        return self._packet.retain

    @property
    def properties(self) -> dict[str, str]:
        """The user properties. Of several with one name, the last."""
        return dict(self._packet.properties.user[2 * self._has_origin : -1 if self._label else None])

    @property
    def sender(self) -> str | None:
        """With `origins=True`: its publisher's verified identity, or `anonymous:CLIENT_ID`."""
        return self._packet.properties.user[0][1] if self._has_origin else None

    @property
    def time(self) -> float | None:
        """With `origins=True`: when the broker received it, in seconds since the Unix epoch."""
        return float(self._packet.properties.user[1][1]) if self._has_origin else None

    @property
    def content_type(self) -> str | None:
        return self._packet.properties.content_type

    @property
    def response_topic(self) -> str | None:
        return self._packet.properties.response_topic

    @property
    def correlation_data(self) -> bytes | None:
        return self._packet.properties.correlation_data

    @property
    def attempt(self) -> int:
        """In a group, 1 more than the number of its deliveries that have failed. Otherwise 1."""
        return self._label.attempt if self._label else 1

    def ack(self) -> None:
        """Tells the broker that this message is dealt with. It never waits, and any thread may call it.

        Of `ack`, `retry` and `reject`, only the first call counts.
        """
        self._conclude(DONE)

    def retry(self, after: float | timedelta = 0, reason: object = "") -> None:
        """Has a group's message delivered again, `after` so many seconds. The rest of its key waits behind it.

        Once it has failed `max_deliveries` times, it becomes a dead letter instead.
        """
        after = after.total_seconds() if isinstance(after, timedelta) else after
        is_in_range = isinstance(after, int | float) and 0 <= after <= MAX_RETRY_AFTER_S
        require(is_in_range, "after", f"seconds from 0 to {MAX_RETRY_AFTER_S}", after)
        self._check_is_shared("retried")
        self._conclude(answers.retry(after, _worded(reason) or "it asked for a retry"))

    def reject(self, reason: object = "") -> None:
        """Makes a dead letter of a group's message, with this reason, which may be an exception."""
        self._check_is_shared("rejected")
        self._conclude(answers.rejection(_worded(reason) or "no reason given"))

    def reply(
        self, payload: object = b"", *, properties: Mapping[str, str] | None = None, content_type: str | None = None
    ) -> Any:
        """Publishes to the message's response topic, as the client that received it. With AsyncClient, await it."""
        topic = self.response_topic
        if not topic or self._publish is None:
            raise ConfigError(
                f"the message to {quoted(self.topic)} is no request: it has no response topic, or is a copy"
            )
        if topic.startswith("$"):  # or its sender could have requests made with this client's rights
            raise ConfigError(f"will not reply to {quoted(topic)}, as topics that start with $ are the broker's")
        token = self.correlation_data
        return self._publish(topic, payload, properties=properties, content_type=content_type, correlation_data=token)

    def _check_is_shared(self, verb: str) -> None:
        if not self._label:
            raise ConfigError(f"only a group's message can be {verb}, and only with securebroker; see group=")
        if not self.qos:  # which its publisher chose, so it must not end the program
            log.warning("a message to %s cannot be %s, as it came at QoS 0", quoted(self.topic), verb)
        elif not self._answer:
            log.warning(
                "a message to %s cannot be %s, as it has been answered; see auto_ack=", quoted(self.topic), verb
            )

    def _conclude(self, outcome: Answer) -> None:
        answer, self._answer = self._answer, None
        if answer:
            answer(outcome)


def _worded(reason: object) -> str:
    return printable(str(reason), MAX_REASON_CHARS)


@dataclass(frozen=True)
class Will:
    """A message that the broker publishes for a client whose connection ends without a goodbye."""

    topic: str
    payload: object = b""
    qos: int = 1
    retain: bool = False
    delay: int = 0
    """Seconds for which a client with a `session` may still come back and cancel it."""
