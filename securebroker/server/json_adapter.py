"""The JSON protocol on a channel, for clients that have no MQTT library. Sessions are durable, and QoS is 1."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from ..core.delivery import Burst, Flight, Terms
from ..core.later import Later
from ..core.ledger import Drop
from ..core.session import Session
from ..core.waiting import Progress, progress_of
from ..errors import Rejected
from ..logs import quoted
from ..message import Envelope
from ..mqtt.packets import NEVER_EXPIRES
from ..mqtt.reasons import ProtocolError, Reason, is_failure
from ..store.interface import SubscriptionRow
from .adapter import BaseAdapter, House
from .channel import Channel
from .json_wire import Framing, Parsed, parse, status
from .mqtt_connect import MAX_CLIENT_ID_CHARS, session_expiry
from .mqtt_output import origin_of

WINDOW = 256  # messages that are written in one go
FRAMES_A_SEGMENT = 8  # DAT110's client fails on a frame that arrives in two pieces, so none is to cross a segment
_NEW_ONLY = 1  # retained messages are sent only to a new subscription


class JsonAdapter(BaseAdapter[Parsed]):
    """Also the Publisher of its line in the waiting room, where a message's ticket is its request."""

    misfit = Drop.UNFIT
    resends = False

    def __init__(self, channel: Channel, house: House, framing: Framing) -> None:
        super().__init__(channel, house)
        self.protocol = framing.name
        self._socket = channel
        self._framing = framing
        self._last_bytes = 0
        self._has_room = True
        self._written: list[int] = []
        self._settle_later = Later(self._settle)

    def _decode(self, data: bytes) -> list[Parsed]:
        texts = self._framing.split(data)
        self._last_bytes = sum(map(len, texts))
        return list(map(parse, texts))

    def hung_up(self) -> None:
        if self._connected:  # a last line may lack its end
            self._take(list(map(parse, self._framing.finish())))
        super().hung_up()

    def _perform(self, requests: list[Parsed]) -> int:
        for kind, run in groupby(requests, attrgetter("kind")):
            if kind == "PUBLISH" and self._connected:
                self._on_publishes(list(run))
                continue
            for parsed in run:
                if not self._ended:
                    self._on_request(parsed)
        if self._framing.error:
            raise self._framing.error
        return self._last_bytes

    def _on_request(self, parsed: Parsed) -> None:
        if not self._connected:
            if parsed.kind != "CONNECT":
                raise ProtocolError(parsed.problem or 'the first request must be {"type":"CONNECT","user":"NAME"}')
            self._on_connect(parsed)
        elif parsed.kind == "DISCONNECT":
            self._tell(parsed, Reason.SUCCESS)
            self._end()
        else:
            try:
                self._tell(parsed, Reason.SUCCESS, **self._carry_out(parsed))
            except Rejected as refusal:
                self._house.faults.warning("refused a request of %s: %s", self._session, refusal.reason)
                self._tell(parsed, refusal.code, refusal.reason)

    def _carry_out(self, parsed: Parsed) -> dict[str, Any]:
        """Returns what to add to the answer. Raises Rejected."""
        session, catalogue, topic = self._session, self._hub.catalogue, parsed.request.topic or ""
        match parsed.kind:
            case "CREATETOPIC":
                catalogue.create(session, topic)
            case "DELETETOPIC":
                catalogue.delete(session, topic)
            case "SUBSCRIBE":
                if (verdict := session.subscribe(topic, SubscriptionRow(1), _NEW_ONLY)).code:
                    raise Rejected(verdict.reason, verdict.code)
            case "UNSUBSCRIBE":
                session.unsubscribe(topic)
            case "LISTTOPICS":
                topics, reached = catalogue.page(session, topic or "#", parsed.request.after)
                return {"topics": topics, "reached": reached}
            case _:
                raise Rejected(parsed.problem or "it has connected already", Reason.PROTOCOL_ERROR)
        return {}

    def _on_connect(self, parsed: Parsed) -> None:
        def open_session(identity: str) -> tuple[Session, int]:
            user, expiry_s = parsed.request.user or "", session_expiry(NEVER_EXPIRES, self._house.limits)
            if not 0 < len(user) <= MAX_CLIENT_ID_CHARS or "\0" in user:
                cause = f"the user {quoted(user)} is not a name of 1 to {MAX_CLIENT_ID_CHARS} characters"
                raise Rejected(cause, Reason.CLIENT_IDENTIFIER_NOT_VALID)
            return self._hub.sessions.connect(identity, user, self, clean=False, expiry_s=expiry_s, will=None)[0], 0

        if self._let_in(parsed, open_session):
            self._socket.probe_peer()
            self._tell(parsed, Reason.SUCCESS)

    def _login_of(self, connect: Parsed) -> tuple[str | None, bytes | None]:
        password = connect.request.password
        return connect.request.user, None if password is None else password.encode()

    def _turn_away(self, connect: Parsed, refusal: Rejected) -> None:
        self._tell(connect, refusal.code, refusal.reason)

    def _say_goodbye(self, code: Reason, reason: str) -> None:
        self._tell(None, code, reason)

    def _tell(self, parsed: Parsed | None, code: int, reason: str = "", **more: Any) -> None:
        if self._framing.takes_status and (is_failure(code) or more or (parsed and parsed.has_id)):
            self.answer(self._framing.wrap(status(parsed, code, reason, **more)))

    # Publishing

    def _on_publishes(self, run: list[Parsed]) -> None:
        who, now = (self._session.identity, self._session.client_id), self._hub.clock()
        messages = [Envelope(each.request.topic or "", each.payload, 1, each.request.retain, *who, now) for each in run]
        self._hub.waiting.publish(self, messages, run)

    def submit(self, messages: list[Envelope], tickets: Sequence[Parsed]) -> Progress:
        dispatcher = self._hub.dispatcher
        publish = dispatcher.publish if self._framing.takes_status else dispatcher.publish_unattended
        verdicts = publish(messages, may_wait=True)
        for parsed, verdict in zip(tickets, verdicts, strict=False):
            if verdict.awaits is None:
                self._tell(parsed, verdict.code, verdict.reason)
        return progress_of(verdicts)

    # Delivering

    @property
    def window(self) -> int:
        return WINDOW * self._has_room

    def send_burst(self, burst: Burst, terms: Terms) -> int:
        return self._write(burst.messages).count(b"")

    def send_flights(self, flights: list[Flight]) -> list[Flight]:
        due = [flight for flight in flights if not flight.released]
        written = self._write([flight.message for flight in due if flight.message])
        self._written += [flight.packet_id for flight in flights if flight.qos]
        self._settle_later()
        return [flight for flight, data in zip(due, written, strict=True) if not data]

    def _write(self, messages: list[Envelope]) -> list[bytes]:
        pieces = list(map(self._wrap, messages))
        if self._framing.takes_status:
            self._socket.write(b"".join(pieces))
            return pieces
        for start in range(0, len(pieces), FRAMES_A_SEGMENT):
            self._socket.write(b"".join(pieces[start : start + FRAMES_A_SEGMENT]))
            self._socket.flush()
        return pieces

    def _wrap(self, message: Envelope) -> bytes:
        try:
            text = message.payload.decode()
        except UnicodeDecodeError:
            return b""
        return self._framing.wrap(
            {"type": "PUBLISH", "user": origin_of(message), "topic": message.topic, "message": text}
        )

    def _settle(self) -> None:
        """A delivery is done once it is written."""
        written, self._written = self._written, []
        if written and self._connected:
            self._session.outbox.settle(written)

    def _end(
        self, code: Reason | None = None, reason: str = "", *, keep_will: bool = True, is_blameless: bool = False
    ) -> None:
        self._has_room = False  # or settling would bring the next messages
        self._settle()
        super()._end(code, reason, keep_will=keep_will, is_blameless=is_blameless)
