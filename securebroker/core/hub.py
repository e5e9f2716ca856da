"""Puts the parts of the core together."""

import asyncio
import time
from collections.abc import Callable

from ..constraints import Constraints
from ..security.access import Access
from ..store.interface import Snapshot, Store
from .dead_letters import DeadLetters
from .dispatcher import Dispatcher
from .journal import Journal
from .quotas import Allowance, Quotas
from .retained import Retained
from .services import Services
from .sessions import Sessions
from .streams import Streams

SURVEY_S = 1.0  # for counting the retained messages that new rules withhold; the rest go uncounted
TICK_S = 0.25  # how late an expiry may be, and how much progress at QoS 1 a crash may undo


class Hub:
    """Its owner runs `journal.run`, and calls `tick` every TICK_S."""

    def __init__(
        self,
        store: Store,
        snapshot: Snapshot,
        constraints: Constraints,
        clock: Callable[[], float],
        quotas: Quotas,
        access: Access | None = None,
    ) -> None:
        self.clock = clock
        self.quotas = quotas
        self.journal = Journal(store)
        self._streams = Streams(self.journal, quotas)
        self.retained = Retained(self.journal, quotas)
        self.retained.restore(snapshot.retained)
        self.dead_letters = DeadLetters(self.journal, quotas)
        self.dispatcher = Dispatcher(
            constraints, self._streams, self.retained, self.dead_letters, quotas, clock, snapshot.last_message_id
        )
        self.dispatcher.admit(access)
        subscriptions = Allowance(
            quotas.max_subscriptions_per_identity, "subscriptions", "--max-identity-subscriptions"
        )
        self.sessions = Sessions(Services(self.journal, self._streams, self.dispatcher, quotas, subscriptions, clock))
        self.sessions.restore(snapshot)

    async def enforce(self, constraints: Constraints) -> list[str]:
        """Judges by these from the next message on. Returns a warning if they withhold retained messages."""
        self.dispatcher.enforce(constraints)
        withheld, deadline, at_least = 0, time.monotonic() + SURVEY_S, ""
        for message in self.retained.matching("#"):
            withheld += bool(message and self.dispatcher.objection_to(message))
            await asyncio.sleep(0)
            if time.monotonic() > deadline:
                at_least = "at least "
                break
        return [f"retained messages that break these rules and are not served: {at_least}{withheld}"] * bool(withheld)

    async def admit(self, access: Access | None) -> list[str]:
        self.dispatcher.admit(access)
        return []

    def tick(self) -> None:
        now = self.clock()
        self.retained.tick(now)
        self.sessions.tick(now)
        self._streams.tick()
        self.dead_letters.tick()
        self.journal.checkpoint()

    def stop(self) -> None:
        """Makes `journal.run` return once everything is saved. No connection may be left."""
        self.tick()
        self.sessions.report_all()
        self.sessions.reports.flush()
        self.dispatcher.flush_logs()
        self.journal.stop()
