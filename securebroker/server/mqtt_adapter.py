"""MQTT 3.1.1 and 5 on a channel: packets in, calls to the core, packets out.

A packet takes effect as it is read. Its answer goes through the journal, which keeps answers in order and holds
each one until what it promises is on disk.
"""

import asyncio
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

from msgspec import structs

from ..config.settings import Limits
from ..core.delivery import Burst, Flight, Terms
from ..core.hub import Hub
from ..core.session import Session
from ..errors import Rejected
from ..logs import ThrottledLog, log, printable
from ..message import MEMORY_OVERHEAD_BYTES
from ..mqtt import packets as mqtt
from ..mqtt.decode import Decoder
from ..mqtt.encode import encode
from ..mqtt.extensions import REJOIN
from ..mqtt.reasons import ProtocolError, Reason, is_failure
from ..topics import SHARE
from .brake import Tally
from .channel import Channel
from .gate import Credentials
from .mqtt_connect import max_packet_bytes, negotiate, session_expiry
from .mqtt_extensions import is_unread, refusal_in, subscription_wishes, understood
from .mqtt_output import MqttOutput
from .mqtt_publishing import MqttPublishing

CONNECT_TIMEOUT_S = 10.0  # a peer that has sent no CONNECT by then is cut off
LOGIN_TIMEOUT_S = 30.0  # the same for a password that is still waiting to be checked
MAX_UNREAD_ANSWER_BYTES = 2**20  # a client that has left this much unread is not read either, until it does

_qos_of = attrgetter("qos")
_PINGRESP = encode(mqtt.PingResp(), mqtt.V5)
_TLS_HELLO = b"\x16\x03"


class MqttAdapter:
    """Also the Outlet of its session, and the Wire of its publishing."""

    _session: Session
    _output: MqttOutput
    _publishing: MqttPublishing

    def __init__(
        self, channel: Channel, hub: Hub, limits: Limits, faults: ThrottledLog, is_admin: Callable[[Credentials], bool]
    ) -> None:
        self.unread_bytes = channel.unread_bytes
        self._channel = channel
        self._visitor = channel.visitor
        self._is_admin = is_admin
        self._login: asyncio.Task[None] | None = None
        self._before_login: list[mqtt.Packet] = []
        self._is_paused_for_login = False
        self._hub = hub
        self._limits = limits
        self._faults = faults
        self._decoder = Decoder(max_packet_bytes=max_packet_bytes(limits))
        self._connected = self._ended = self._is_crowded = False
        self._unread_answer_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._heard_at = self._loop.time()
        self._patience_s = CONNECT_TIMEOUT_S
        self._timer = self._loop.call_later(self._patience_s, self._check_silence)

    # What the channel calls

    def receive(self, data: bytes) -> Tally:
        if self._ended:
            return Tally()
        if self._connected:
            self._heard_at = self._loop.time()
        received = self._decoder.feed(data)
        if not self._connected and self._decoder.error and data.startswith(_TLS_HELLO):
            self._decoder.error = ProtocolError("it speaks TLS, and this port is plain TCP")
        if not self._connected and (received or self._login) and self._visitor.needs_login:
            self._before_login += received
            self._login = self._login or self._loop.create_task(self._log_in(cast(mqtt.Connect, received[0])))
            # Reading goes on if only the CONNECT has come, so that a client which gives up leaves the line.
            if (len(self._before_login) > 1 or not received) and not self._is_paused_for_login:
                self._is_paused_for_login = True
                self._channel.pause_reading()
            return Tally()
        return self._take(received)

    async def _log_in(self, connect: mqtt.Connect) -> None:
        self._patience_s = LOGIN_TIMEOUT_S
        try:
            await self._visitor.log_in(connect.username, connect.password)
        except Rejected as refusal:
            self._turn_away(connect, refusal)
        else:
            self._take(self._before_login)
        self._before_login = []
        if self._is_paused_for_login:
            self._channel.resume_reading()

    def _take(self, received: list[mqtt.Packet]) -> Tally:
        dispatcher = self._hub.dispatcher
        refused_before, last_id = dispatcher.refused, dispatcher.last_id
        try:
            for kind, packets in groupby(received, type):
                self._handle(kind, list(packets))
                if self._ended:
                    return Tally()
            if self._decoder.error:
                raise self._decoder.error
        except ProtocolError as error:
            self.fail(error.code, str(error))
            return Tally()
        journal = self._hub.journal
        if journal.owes(self._channel) or dispatcher.last_id != last_id:  # at QoS 0 it may have been queued
            journal.batch_bytes += self._decoder.last_bytes + len(received) * MEMORY_OVERHEAD_BYTES
            if journal.batch_bytes > self._hub.quotas.max_batch_bytes:
                self._channel.pause_reading()
                journal.after(self._resume)
        return Tally(len(received), dispatcher.refused - refused_before)

    def drained(self) -> None:
        if self._unread_answer_bytes > MAX_UNREAD_ANSWER_BYTES:
            self._resume()
        self._unread_answer_bytes = 0
        if self._connected:
            self._session.outbox.pump()

    def hung_up(self) -> None:
        self._end()

    def shut_down(self) -> None:
        self._end(Reason.SERVER_SHUTTING_DOWN, "the broker is shutting down")

    def expel(self, cause: str) -> None:
        if self._connected:  # any other is told when it says CONNECT
            self._hub.waiting.leave(self._session.identity, self._session.client_id, is_trusted=False)
            self._end(Reason.NOT_AUTHORIZED, cause, keep_will=False)

    # What the core calls

    @property
    def may_administer(self) -> bool:
        return self._is_admin(self._visitor.credentials)

    @property
    def window(self) -> int:
        return self._output.window

    @property
    def congested(self) -> bool:
        return self._channel.congested

    @property
    def is_slowed(self) -> bool:
        return not self._is_crowded and (self._session.identity, self._session.client_id) in self._hub.waiting.lines

    def send_burst(self, burst: Burst, terms: Terms) -> int:
        data, too_large = self._output.burst(burst, terms)
        self._channel.write(data)
        return too_large

    def send_flights(self, flights: list[Flight]) -> list[Flight]:
        data, too_large = self._output.flights(flights)
        self._channel.write(data)
        return too_large

    def displace(self) -> None:
        self._channel.catch_up()
        self._end(Reason.SESSION_TAKEN_OVER, "another connection took over the session")

    def dismiss(self, cause: str) -> None:
        self.fail(Reason.ADMINISTRATIVE_ACTION, cause)

    def set_crowded(self, is_crowded: bool) -> None:
        if is_crowded:  # it cannot be heard, so its keep-alive goes by whether its line moves
            self._heard_at = self._loop.time()
        if is_crowded != self._is_crowded:
            self._is_crowded = is_crowded
            (self._channel.pause_reading if is_crowded else self._resume)()

    # Packets from the client

    def _handle(self, kind: type[mqtt.Packet], packets: list[Any]) -> None:
        """Takes a run of packets of one kind. The two kinds that come in floods are handled by the run."""
        if kind is mqtt.Publish:
            for qos, run in groupby(packets, _qos_of):
                if not self._ended:
                    self._publishing.receive(qos, list(run))
        elif kind is mqtt.PubAck:
            self._on_pubacks(packets)
        elif kind in _HANDLERS:
            for packet in packets:
                if not self._ended:
                    _HANDLERS[kind](self, packet)
        else:
            raise ProtocolError(f"a client cannot send {mqtt.name_of(kind)}")

    def _on_connect(self, packet: mqtt.Connect) -> None:
        hub, credentials = self._hub, self._visitor.credentials
        if credentials.objection:
            self._turn_away(packet, Rejected(credentials.objection.cause, Reason.NOT_AUTHORIZED))
            return
        self._output = MqttOutput(packet, hub.clock)
        try:
            grant = negotiate(packet, credentials.identity, self._limits, hub)
            self._session, present = hub.sessions.connect(
                credentials.identity,
                grant.client_id,
                self,
                clean=packet.clean_start,
                expiry_s=grant.expiry_s,
                will=grant.will,
                rejoins=(REJOIN, "false") not in packet.properties.user,
            )
        except Rejected as refusal:
            self._faults.warning("refused the CONNECT from %s: %s", self._visitor.peer, refusal.reason)
            self._turn_away(packet, refusal)
            return
        self._connected = True
        self._publishing = MqttPublishing(hub, self._session, self._output, self)
        self._channel.note_admission()
        self.answer(self._output.answer(mqtt.ConnAck(present, Reason.SUCCESS, grant.properties)))
        log.debug("%s connected from %s", self._session, self._visitor.peer)
        self._timer.cancel()
        if grant.keep_alive_s:
            self._heard_at = self._loop.time()
            self._patience_s = 1.5 * grant.keep_alive_s  # [MQTT-3.1.2-22]
            self._timer = self._loop.call_later(self._patience_s, self._check_silence)

    def _turn_away(self, connect: mqtt.Connect, refusal: Rejected) -> None:
        self.answer(MqttOutput(connect, self._hub.clock).answer(mqtt.ConnAck(code=refusal.code), refusal.reason))
        self._end()

    def _on_pubacks(self, packets: list[mqtt.PubAck]) -> None:
        outbox = self._session.outbox
        acknowledged = [packet.packet_id for packet in packets if packet.code < Reason.UNSPECIFIED_ERROR]
        if len(acknowledged) < len(packets):
            for packet in packets:
                if is_failure(packet.code):
                    outbox.refuse(packet.packet_id, 1, refusal_in(packet))
        outbox.settle(acknowledged, qos=1)

    def _on_pubrel(self, packet: mqtt.PubRel) -> None:
        known = self._session.forget_receipt(packet.packet_id)
        self.answer(self._output.answer(mqtt.PubComp(packet.packet_id, _found(known))))

    def _on_pubrec(self, packet: mqtt.PubRec) -> None:
        if is_failure(packet.code):
            self._session.outbox.refuse(packet.packet_id, 2, refusal_in(packet))
        else:
            known = self._session.release(packet.packet_id)
            self.answer(self._output.answer(mqtt.PubRel(packet.packet_id, _found(known))))

    def _on_pubcomp(self, packet: mqtt.PubComp) -> None:
        self._session.outbox.settle([packet.packet_id], qos=2)

    def _on_subscribe(self, packet: mqtt.Subscribe) -> None:
        codes, reason = [], ""
        wishes, refusal = subscription_wishes(packet.properties)
        for request in packet.requests:
            if request.filter.startswith(SHARE):
                if request.no_local:
                    raise ProtocolError("a shared subscription cannot have No Local")  # [MQTT-3.8.3-4]
                request.qos = min(request.qos, 1)
            asked = {
                "qos": request.qos,
                "no_local": request.no_local,
                "retain_as_published": request.retain_as_published,
            }
            options = structs.replace(wishes, **asked)
            verdict = refusal or self._session.subscribe(request.filter, options, request.retain_handling)
            codes.append(verdict.code or request.qos)
            if verdict.code:
                self._faults.warning("refused a subscription of %s: %s", self._session, verdict.reason)
                reason = reason or verdict.reason
        self.answer(self._output.answer(mqtt.SubAck(packet.packet_id, codes, understood(packet.properties)), reason))

    def _on_unsubscribe(self, packet: mqtt.Unsubscribe) -> None:
        codes: list[int] = [
            Reason.SUCCESS if self._session.unsubscribe(topic_filter) else Reason.NO_SUBSCRIPTION_EXISTED
            for topic_filter in packet.filters
        ]
        self.answer(self._output.answer(mqtt.UnsubAck(packet.packet_id, codes)))

    def _on_pingreq(self, _: mqtt.PingReq) -> None:
        self.answer(_PINGRESP)

    def _on_disconnect(self, packet: mqtt.Disconnect) -> None:
        if (expiry_s := packet.properties.session_expiry) is not None:
            if expiry_s and self._session.expiry_s == 0:
                raise ProtocolError("a session that was to end with its connection cannot be kept after all")
            self._session.expiry_s = session_expiry(expiry_s, self._limits)
        self._end(keep_will=packet.code != Reason.SUCCESS, is_blameless=is_unread(packet))  # [MQTT-3.14.4-3]

    # The connection's own life

    def answer(self, data: bytes) -> None:
        self._hub.journal.reply(self._channel, data)
        if self._channel.congested:
            before = self._unread_answer_bytes
            self._unread_answer_bytes += len(data)
            if before <= MAX_UNREAD_ANSWER_BYTES < self._unread_answer_bytes:
                self._channel.pause_reading()

    def _resume(self) -> None:
        self._heard_at = self._loop.time()  # a client is not silent while it is we who do not listen
        self._channel.resume_reading()

    def _check_silence(self) -> None:
        left_s = max(self._heard_at, self._channel.held_until) + self._patience_s - self._loop.time()
        if left_s > 0.001:
            self._timer = self._loop.call_later(left_s, self._check_silence)
        else:
            if self._login and not self._connected:
                self.fail(Reason.SERVER_BUSY, f"its login had no turn within {self._patience_s:g} s")
                return
            if self._is_crowded:
                self.fail(
                    Reason.QUOTA_EXCEEDED, f"its publishes were held up, and it unread, for {self._patience_s:g} s"
                )
                return
            what = "nothing, not even a ping," if self._connected else "no CONNECT"
            self.fail(Reason.KEEP_ALIVE_TIMEOUT, f"it sent {what} for {self._patience_s:g} s")

    def fail(self, code: Reason, cause: str) -> None:
        who = f"{self._session} at {self._visitor.peer}" if self._connected else self._visitor.peer
        self._faults.warning("closed the connection of %s: %s", who, printable(cause, 500))
        if not self._connected:  # no DISCONNECT may come before a CONNACK [MQTT-3.14.0-1]
            if code == Reason.UNSUPPORTED_PROTOCOL_VERSION:
                self.answer(encode(mqtt.ConnAck(code=code), mqtt.V311))
            elif self._decoder.version == mqtt.V5:
                self.answer(encode(mqtt.ConnAck(code=code), mqtt.V5))
        self._end(code, cause)

    def _end(
        self, code: Reason | None = None, reason: str = "", *, keep_will: bool = True, is_blameless: bool = False
    ) -> None:
        """Lets go of the session at once, and of the channel when the answers so far are out."""
        if self._ended:
            return
        self._ended = True
        self._timer.cancel()
        if self._login:
            self._login.cancel()
        if self._connected:
            self._connected = False
            if code and self._output.version == mqtt.V5:
                self.answer(self._output.answer(mqtt.Disconnect(code), reason))
            self._hub.waiting.leave(self._session.identity, self._session.client_id)
            self._hub.sessions.disconnect(self._session, keep_will=keep_will, is_blameless=is_blameless)
        self._hub.journal.after(self._channel.close)


def _found(known: bool) -> Reason:
    return Reason.SUCCESS if known else Reason.PACKET_IDENTIFIER_NOT_FOUND


_HANDLERS: dict[type[mqtt.Packet], Callable[[MqttAdapter, Any], None]] = {
    mqtt.Connect: MqttAdapter._on_connect,
    mqtt.PubRec: MqttAdapter._on_pubrec,
    mqtt.PubRel: MqttAdapter._on_pubrel,
    mqtt.PubComp: MqttAdapter._on_pubcomp,
    mqtt.Subscribe: MqttAdapter._on_subscribe,
    mqtt.Unsubscribe: MqttAdapter._on_unsubscribe,
    mqtt.PingReq: MqttAdapter._on_pingreq,
    mqtt.Disconnect: MqttAdapter._on_disconnect,
}
