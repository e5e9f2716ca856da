"""What a client has asked of the broker, kept across connections until it is answered."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

from ..errors import ConnectionFailed, Rejected, SecureBrokerError
from ..logs import printable
from ..mqtt.encode import encode
from ..mqtt.packets import (
    MAX_PACKET_ID,
    V5,
    Ack,
    FilterAck,
    PubComp,
    Publish,
    PubRec,
    PubRel,
    Subscribe,
    Unsubscribe,
)
from ..mqtt.reasons import Reason, describe, is_failure
from .connection import Connection

MAX_OPEN = 1024  # requests that await an answer, unless the broker allows fewer; further callers wait


@dataclass(slots=True, eq=False)
class Request:
    packet: Publish | Subscribe | Unsubscribe
    done: Callable[[SecureBrokerError | None], None]
    """Called in the very turn that the answer is read, so before any packet that follows it."""
    released: bool = False
    answer: Ack | FilterAck | None = None
    """The first that it got."""


def completing(future: asyncio.Future[None]) -> Callable[[SecureBrokerError | None], None]:
    def done(error: SecureBrokerError | None) -> None:
        if not future.done() and error:
            future.set_exception(error)
        elif not future.done():
            future.set_result(None)

    return done


class Requests:
    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._open: dict[int, Request] = {}
        self._last_id = random.randrange(MAX_PACKET_ID)
        self._clean_ids: set[int] | None = None
        """In a session begun by an earlier process, the identifiers known to hold no QoS 2 publish of its."""
        self._has_connected = False

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request, *, first: bool = False) -> None:
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=not first)
        self.pump()

    def submit_all(self, requests: list[Request]) -> None:
        self._waiting.update(dict.fromkeys(requests))
        self.pump()

    def withdraw(self, request: Request) -> None:
        """Forgets a request that has not been sent. One that has must run its course."""
        self._waiting.pop(request, None)

    def is_changing(self, topic_filter: str) -> bool:
        """Whether a SUBSCRIBE or UNSUBSCRIBE for this filter has been sent and not answered."""
        return any(
            (isinstance(packet, Unsubscribe) and topic_filter in packet.filters)
            or (isinstance(packet, Subscribe) and packet.requests[0].filter == topic_filter)
            for packet in (request.packet for request in self._open.values())
        )

    def connected(self, connection: Connection, session_present: bool) -> None:
        if not session_present:
            self._clean_ids = None
        elif not self._has_connected:
            self._clean_ids = set()
        self._has_connected = True
        self._connection = connection
        if session_present:
            for request in list(self._open.values()):  # [MQTT-4.4.0-1]
                self._transmit(connection, request, again=True)
        self.pump()

    def session_lost(self) -> None:
        """Makes new requests of the open ones, as far as that is safe."""
        unanswered, self._open = self._open, {}
        for request in reversed(unanswered.values()):
            if request.released:
                request.done(None)
            elif isinstance(request.packet, Publish) and request.packet.qos == 2:
                cause = "the connection and its session were lost, so this QoS 2 message may or may not have arrived"
                request.done(ConnectionFailed(f"{cause}; a client with a session can resend it safely"))
            else:
                self.submit(request, first=True)

    def disconnected(self) -> None:
        self._connection = None

    def fail(self, error: SecureBrokerError) -> None:
        requests = [*self._open.values(), *self._waiting]
        self._open.clear()
        self._waiting.clear()
        for request in requests:
            request.done(copy(error))

    def pump(self) -> None:
        while self._waiting and (connection := self._connection) and not connection.congested:
            if len(self._open) >= min(connection.limits.receive_maximum or MAX_OPEN, MAX_OPEN):
                return
            request, _ = self._waiting.popitem(last=False)
            if not isinstance(request.packet, Publish) or request.packet.qos:
                request.packet.packet_id = self._free_id()
                self._open[request.packet.packet_id] = request
            self._transmit(connection, request, again=False)

    def answered(self, answer: Ack | FilterAck) -> None:
        request = self._open.get(answer.packet_id)
        if request is None or (isinstance(answer, PubComp) and not request.released):
            return
        request.answer = request.answer or answer
        code = max(answer.codes, default=0) if isinstance(answer, FilterAck) else answer.code
        if is_failure(code) and not isinstance(answer, PubComp):
            reason = answer.properties.reason_string or describe(code)
            self._finish(request, Rejected(printable(reason, 2000), code))
        elif isinstance(answer, PubRec) and self._connection:
            request.released = True
            self._connection.send(PubRel(answer.packet_id))
        else:
            self._finish(request, None)
        self.pump()

    def _transmit(self, connection: Connection, request: Request, *, again: bool) -> None:
        packet = request.packet
        if request.released:
            connection.send(PubRel(packet.packet_id))
            return
        if isinstance(packet, Publish):
            packet.dup, connection.has_published = again, True
        data = encode(packet, V5)
        if len(data) > (limit := connection.limits.maximum_packet_size or len(data)):
            reason = f"the packet is {len(data)} bytes, and the broker takes at most {limit}"
            self._finish(request, Rejected(reason, Reason.PACKET_TOO_LARGE))
            return
        if isinstance(packet, Publish) and packet.qos == 2 and not again:
            self._clear_id(connection, packet.packet_id)
        connection.write(data)
        if not packet.packet_id:
            request.done(None)

    def _clear_id(self, connection: Connection, packet_id: int) -> None:
        """A process that died before its PUBREL left the identifier taken, and the broker would acknowledge
        the next message to use it as a repeat, without passing it on.
        """
        if self._clean_ids is not None and packet_id not in self._clean_ids:
            self._clean_ids.add(packet_id)
            connection.send(PubRel(packet_id))

    def _finish(self, request: Request, error: SecureBrokerError | None) -> None:
        self._open.pop(request.packet.packet_id, None)
        request.done(error)

    def _free_id(self) -> int:
        while True:
            self._last_id = self._last_id % MAX_PACKET_ID + 1
            if self._last_id not in self._open:
                return self._last_id
