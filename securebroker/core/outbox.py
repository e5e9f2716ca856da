"""Moves messages from a session's backlog to its connection, as fast as the client takes them and no faster."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

from ..errors import StoreError
from ..message import MEMORY_OVERHEAD_BYTES, Envelope, sizes
from ..store.interface import Store
from .backlog import Backlog, Run
from .delivery import Burst, Flight, Interest, Outlet, Terms
from .ledger import Drop, Ledger
from .quotas import KIB
from .services import Services
from .streams import Cursor
from .window import Window

TURN_BYTES = 256 * KIB  # sent to one session before the others get their turn
SEARCH_BYTES = KIB  # what a step of the search for retained messages counts for against that


class Owner(Protocol):
    """What an outbox needs of its session."""

    identity: str
    client_id: str
    durable: bool

    def save_soon(self) -> None: ...

    def save_now(self) -> None: ...


class Replay(NamedTuple):
    """The retained messages that a subscription found."""

    messages: Iterator[Envelope | None]
    last_id: int
    """Queued messages up to this id are older, so they go first. Later ones wait."""
    interest: Interest


class Outbox:
    def __init__(self, owner: Owner, services: Services, ledger: Ledger, window: Window) -> None:
        self.outlet: Outlet | None = None
        self.identity = owner.identity
        self.window = window
        self.backlog = Backlog(services.streams, services.journal, services.quotas, ledger, self.pump)
        self.wake = self.backlog.wake
        self._owner = owner
        self._services = services
        self._ledger = ledger
        self.replays: dict[str, Replay] = {}
        self._holds = 0
        self._pump_is_due = False
        # QoS 0 messages that must not overtake the CONNACK, or the first retained messages after a SUBACK.
        self._waiting: deque[tuple[Burst, Terms]] | None = None
        self._waiting_bytes = 0

    def attach(self, outlet: Outlet) -> None:
        """Starts to deliver once the open batch, and with it the answer to CONNECT, is out."""
        self.outlet = outlet
        self.window.rewind()
        self._waiting = deque()
        self._hold()

    def detach(self) -> None:
        self.outlet = None
        self._waiting, self._waiting_bytes = None, 0
        self.backlog.sleep()

    def replay(self, topic_filter: str, last_id: int, interest: Interest) -> None:
        """Sends retained messages once the open batch, and with it the answer to SUBSCRIBE, is out."""
        messages = self._services.dispatcher.retained_for(topic_filter, last_id)
        self.replays.pop(topic_filter, None)
        self.replays[topic_filter] = Replay(messages, last_id, interest.for_retained())
        if self.outlet:
            self._waiting = self._waiting or deque()
            self._hold()

    def offer(self, burst: Burst, interest: Interest) -> None:
        outlet, terms = self.outlet, interest.terms
        assert outlet is not None
        if interest.own_terms is not terms and self._is_own(burst.messages[0]):
            if interest.own_terms is None:
                return
            terms = interest.own_terms
        if outlet.unread_bytes() + self._waiting_bytes >= self._services.quotas.max_unread_bytes:
            self._ledger.drop(Drop.NOT_READING, len(burst.messages))
        elif self._waiting is not None:
            self._waiting.append((burst, terms))
            self._waiting_bytes += sum(sizes(burst.messages)) + len(burst.messages) * MEMORY_OVERHEAD_BYTES
        elif too_large := outlet.send_burst(burst, terms):
            self._ledger.drop(Drop.TOO_LARGE, too_large)

    def fell_behind(self, cursor: Cursor) -> None:
        self.backlog.apply_floor(cursor)
        self._ledger.note_trouble()

    def settle(self, packet_ids: list[int], qos: int) -> None:
        self.window.settle(packet_ids, qos)
        self._owner.save_soon()
        self.pump()

    def pump(self) -> None:
        """Sends what can be sent. Whatever stops it has a way to call it again."""
        outlet = self.outlet
        if outlet is None or self._holds or outlet.congested:
            return
        if self.window.unsent:
            self._send_unsent(outlet)
        else:
            self._send_new(outlet)
        if self._waiting is not None and not self._holds:
            waiting, self._waiting, self._waiting_bytes = self._waiting, None, 0
            for burst, terms in waiting:
                self._ledger.drop(Drop.TOO_LARGE, outlet.send_burst(burst, terms))

    def _send_unsent(self, outlet: Outlet) -> None:
        window = self.window
        if unloaded := window.unloaded():
            self._holds += 1
            self._services.journal.background(partial(self._load, unloaded))
            return
        self._withdraw_ungranted()
        # The client may have come back with a smaller Receive Maximum. [MQTT-3.3.4-9]
        room = outlet.window - (len(window.flights) - len(window.unsent))
        flights = [window.unsent.pop(packet_id) for packet_id in list(window.unsent)[: max(0, room)]]
        self._send(outlet, flights)
        if flights or not window.unsent:
            self._pump_later()

    def _withdraw_ungranted(self) -> None:
        due = {key: f.message for key, f in self.window.unsent.items() if f.message and not f.released}
        if barred := self._services.dispatcher.unreadable(self.identity, due.values()):
            self.window.settle(withdrawn := [key for key, message in due.items() if message.topic in barred])
            self._ledger.drop(Drop.NOT_ALLOWED, len(withdrawn))

    def _send_new(self, outlet: Outlet) -> None:
        window, quotas = self.window, self._services.quotas
        count = min(outlet.window, quotas.max_in_flight) - len(window.flights)
        room = min(TURN_BYTES, quotas.max_in_flight_bytes - window.bytes)
        flights: list[Flight] = []
        taken = False
        while count > 0 and room > 0 and (run := self._next_run(count, room)):
            taken = True
            count -= len(run.messages)
            room -= sum(run.sizes) if run.messages else SEARCH_BYTES
            flights += self._board(run)
        if not taken:
            return
        self._owner.save_soon()
        if self._owner.durable and any(flight.qos == 2 for flight in flights):
            # Were its packet identifier lost in a crash, the client would take the resend for a new message.
            window.unsent = {flight.packet_id: flight for flight in flights}
            self._owner.save_now()
            self._hold()
            return
        self._send(outlet, flights)
        if count <= 0 or room <= 0:
            self._pump_later()

    def _next_run(self, count: int, room: int) -> Run | None:
        if not self.replays:
            return self.backlog.take(count, room, math.inf)
        topic_filter, replay = next(iter(self.replays.items()))
        if (older := self.backlog.take(count, room, replay.last_id)) or self.backlog.loading:
            return older
        try:
            found = [message] if (message := next(replay.messages)) else []
        except StopIteration:
            found = []
            del self.replays[topic_filter]
        return Run(found, sizes(found), replay.interest)

    def _board(self, run: Run) -> list[Flight]:
        messages, weights, interest = run
        dispatcher = self._services.dispatcher
        barred = dispatcher.unreadable(self.identity, messages)
        if not barred and interest.own_terms is interest.terms and {m.lifetime for m in messages} == {None}:
            return self.window.board(messages, weights, interest.terms)
        flights = []
        now = self._services.clock()
        for message, size in zip(messages, weights, strict=True):
            terms = interest.own_terms if self._is_own(message) else interest.terms
            if message.topic in barred:
                # One that came under today's access rules was never the session's, so it is no loss.
                self._ledger.drop(Drop.NOT_ALLOWED, int(message.id <= dispatcher.access_since))
            elif terms and message.expired(now):
                self._ledger.drop(Drop.EXPIRED, 1)
            elif terms:
                flights += self.window.board([message], [size], terms)
        return flights

    def _send(self, outlet: Outlet, flights: list[Flight]) -> None:
        too_large = outlet.send_flights(flights)  # these count as delivered [MQTT-3.1.2-25]
        self._ledger.drop(Drop.TOO_LARGE, len(too_large))
        if done := too_large + [flight for flight in flights if not flight.qos]:
            self.window.settle([flight.packet_id for flight in done])

    def _is_own(self, message: Envelope) -> bool:
        return message.client_id == self._owner.client_id and message.sender == self._owner.identity

    def _hold(self) -> None:
        """Sends nothing more until the open batch completes."""
        self._holds += 1
        self._services.journal.after(self._let_go)

    def _let_go(self) -> None:
        self._holds -= 1
        self.pump()

    async def _load(self, flights: list[Flight], store: Store) -> None:
        messages = await store.read_messages({flight.message_id for flight in flights})
        for flight in flights:
            flight.message = messages.get(flight.message_id)
            if flight.message is None and self.window.flights.get(flight.packet_id) is flight and self.outlet:
                raise StoreError(f"the store is damaged: it lacks message {flight.message_id}")
        if self.outlet is None:
            self.window.unload()
        self._let_go()

    def _pump_later(self) -> None:
        def pump() -> None:
            self._pump_is_due = False
            self.pump()

        if not self._pump_is_due:
            self._pump_is_due = True
            asyncio.get_running_loop().call_soon(pump)
