"""Messages as a program sends and receives them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..java import JavaValue, from_java
from ..mqtt.packets import Publish


class Message:
    """A message that a subscription received."""

    __slots__ = ("_acknowledge", "_packet", "after_gap")

    def __init__(self, packet: Publish, acknowledge: Callable[[], None] | None) -> None:
        self.after_gap = False
        """Messages may have been missed between the one before and this one."""
        self._packet = packet
        self._acknowledge = acknowledge

    def __repr__(self) -> str:
        return f"<Message {self.topic!r}: {self.payload[:60]!r}{'...' * (len(self.payload) > 60)}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as for another process, has the content. Only the original can be acknowledged."""
        return Message, (self._packet, None)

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
        return dict(self._packet.properties.user)

    @property
    def content_type(self) -> str | None:
        return self._packet.properties.content_type

    @property
    def response_topic(self) -> str | None:
        return self._packet.properties.response_topic

    @property
    def correlation_data(self) -> bytes | None:
        return self._packet.properties.correlation_data

    def ack(self) -> None:
        """Tells the broker that this message is dealt with. It never waits, and any thread may call it."""
        acknowledge, self._acknowledge = self._acknowledge, None
        if acknowledge:
            acknowledge()


@dataclass(frozen=True)
class Will:
    """A message that the broker publishes for a client whose connection ends without a goodbye."""

    topic: str
    payload: object = b""
    qos: int = 1
    retain: bool = False
    delay: int = 0
    """Seconds for which a client with a `session` may still come back and cancel it."""
