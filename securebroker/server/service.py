"""One run of a broker: from opening the store, through listening, to the last commit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from functools import partial
from operator import itemgetter
from typing import Any

from ..config.lists import write_list
from ..config.settings import Settings
from ..core.hub import TICK_S, Hub
from ..core.quotas import Quotas
from ..errors import SecureBrokerError
from ..logs import ThrottledLog, log
from ..store.interface import Store
from ..store.sqlite import SqliteStore
from . import control
from .adapter import House
from .channel import LINGER_S
from .doorway import Doorway
from .gate import Credentials
from .greeter import Greeter
from .listeners import Entrance
from .parts import AccessRules, Line, Rules
from .reload import Reloadable, Reloader, log_warnings
from .safeguards import Safeguards
from .sys_topics import SysTopics
from .vitals import Vitals

REMINDER_S = 86400  # how often the log repeats what is wrong with certificates, or is about to be
CLOCK_JUMP_S = 30  # a step of the system's clock that is worth a line in the log


class Service:
    def __init__(self, settings: Settings, constraints: str | None = None, access: str | None = None) -> None:
        """The texts stand in for their files. Raises ConfigError. Touches neither the store nor a port."""
        self.settings = settings
        self.max_connections = settings.limits.max_connections
        self._rules = Rules(settings, constraints)
        self._access = AccessRules(settings.access, access)
        self.listeners = [Entrance(listener, settings.base) for listener in settings.listeners]
        self._gate_parts = [part for listener in self.listeners for part in listener.gate.parts]
        self._parts: list[Reloadable[Any]] = [self._rules, self._access, *self._gate_parts]
        self._parts += [Line(settings.source)] if settings.source else []
        limits = asdict(settings.limits) | {"only_declared_topics": settings.topics == "declared"}
        self._quotas = Quotas(**{quota.name: limits[quota.name] for quota in fields(Quotas) if quota.name in limits})

    @property
    def warnings(self) -> list[str]:
        return self.settings.warnings + [warning for part in reversed(self._parts) for warning in part.report()[1]]

    def _in_force(self) -> Iterator[str]:
        if self.settings.source:
            yield f"configuration: {self.settings.source}"
        yield from dict.fromkeys(part.report()[0] for part in self._gate_parts)
        yield self._access.report()[0] or "no access rules: every admitted client may use every topic"

    def describe(self) -> Iterator[str]:
        """The configuration and the rules as understood, a line each."""
        yield from map(str, self.listeners)
        yield f"store: {self.settings.data}"
        yield f"topics: {self.settings.topics}"
        yield f"limits: {self.settings.limits}"
        yield f"administrators: {', '.join(self.settings.admins)}"
        yield from self._in_force()
        for grant in self._access.value.grants if self._access.value else ():
            yield f"  {grant.filter}  (line {grant.line})"
            yield from (f"    except={skipped}" for skipped in grant.excepts)
            yield from (f"    {verb}={write_list(names.written)}" for verb, names in grant.names.items())
        yield self._rules.report()[0]
        for block in self._rules.value.blocks:
            yield f"  {block.filter}"
            lines = [(each.line, each.text) for each in block.rules] + [(p.line, p.text) for p in block.policies]
            yield from (
                f"    {text}  (line {line})" for line, text in sorted(lines + block.modifiers, key=itemgetter(0))
            )

    async def run(
        self, stop: asyncio.Event, hang_up: asyncio.Event, on_ready: Callable[[], object] = lambda: None
    ) -> None:
        """Serves until `stop` is set, and reloads whenever `hang_up` is.

        Raises SecureBrokerError if it cannot start, or if the store fails.
        """
        store = SqliteStore(self.settings.data)
        try:
            snapshot = await store.open()
            safeguards = Safeguards(self._access, self.listeners, snapshot.safeguards, self.settings.base)
            for line in (*self._in_force(), self._rules.report()[0]):
                log.info("%s", line)
            log_warnings(self.warnings)
            hub = Hub(store, snapshot, self._rules.value, time.time, self._quotas, self._access.value)
            hub.disk.note(await store.measure())
            self._rules.on_change, self._access.on_change = hub.enforce, hub.admit
            safeguards.record(hub.journal)
            log.info("store: %s (durable sessions: %d)", store.path, len(hub.sessions))
            await self._serve(hub, store, Reloader(self._parts, hang_up), safeguards, stop, on_ready)
        except BaseExceptionGroup as group:
            raise _sole_failure(group) from None
        finally:
            await store.close()
        log.info("stopped")

    async def _serve(
        self,
        hub: Hub,
        store: Store,
        reloader: Reloader,
        safeguards: Safeguards,
        stop: asyncio.Event,
        on_ready: Callable[[], object],
    ) -> None:
        limits = self.settings.limits
        faults = ThrottledLog("requests were refused or connections closed")
        doorway = Doorway(self.max_connections, partial(Greeter, house=House(hub, limits, faults, self._is_admin)))
        vitals, backups = Vitals(hub, doorway), control.BackupOperations(hub, store)
        system = SysTopics(hub, vitals)
        tables = (
            reloader,
            backups,
            control.ClientOperations(hub, doorway, vitals),
            control.LetterOperations(hub, store),
            control.QueueOperations(hub, store),
            control.RetainedOperations(hub, store),
            control.SessionOperations(hub),
            control.TopicOperations(hub),
        )
        desk = control.Desk(hub, {name: operation for each in tables for name, operation in each.table.items()})
        hub.dispatcher.on_request = desk.accept
        ports = ExitStack()
        try:
            if self.settings.metrics:
                from .metrics import Metrics

                await (metrics := Metrics(vitals)).open(*self.settings.metrics)
                ports.callback(metrics.close)
            for listener in self.listeners:
                await listener.open(doorway)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(hub.journal.run())
                work = _tick(hub, doorway, safeguards), self._remind(doorway), desk.run(), reloader.run()
                chores = [tasks.create_task(chore) for chore in (*work, system.run(), backups.run())]
                await hub.journal.completed()
                for listener in self.listeners:
                    log.info("listening on %s", listener.address)
                on_ready()
                await stop.wait()
                for chore in chores:
                    chore.cancel()
                self._stop_accepting(doorway)
                hub.groups.is_stopping = True
                for channel in list(doorway.channels):
                    channel.shut_down()
                safeguards.record(hub.journal)
                hub.stop()
            with suppress(TimeoutError):
                await asyncio.wait_for(doorway.empty.wait(), LINGER_S)
        finally:  # after a failure, whatever is unanswered stays so
            ports.close()
            self._stop_accepting(doorway)
            for channel in list(doorway.channels):
                channel.abort()
            await doorway.empty.wait()
            faults.flush()
            doorway.close()

    def _is_admin(self, shown: Credentials) -> bool:
        first, *others = self.listeners
        if not others and first.is_open_to_this_machine_only:
            return self._access.value is None
        return bool(shown.chain) and shown.identity in self.settings.admins

    async def _remind(self, doorway: Doorway) -> None:
        while True:
            await asyncio.sleep(REMINDER_S)
            log_warnings([warning for part in self._gate_parts for warning in part.report()[1]])
            for listener in self.listeners:
                listener.gate.warned.clear()
            for channel in doorway.channels:  # a client may stay connected from long before its certificate's end
                channel.visitor.gate.warn_of_expiry(channel.visitor.credentials)

    def _stop_accepting(self, doorway: Doorway) -> None:
        doorway.accepting = False
        for listener in self.listeners:
            listener.close()


async def _tick(hub: Hub, doorway: Doorway, safeguards: Safeguards) -> None:
    loop = asyncio.get_running_loop()
    lead_s = hub.clock() - loop.time()
    while True:
        await asyncio.sleep(TICK_S)
        jump_s = hub.clock() - loop.time() - lead_s
        lead_s += jump_s
        if abs(jump_s) >= CLOCK_JUMP_S:
            way = "forward" if jump_s > 0 else "back"
            log.warning("the system's clock has jumped %s by %.0f s, and expiries go by it", way, abs(jump_s))
        doorway.review_expired()
        safeguards.record(hub.journal)
        hub.tick()


def _sole_failure(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """An error that users are meant to see, freed from its task groups. A bug keeps them, for the traceback."""
    first: BaseException = group
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    return first if isinstance(first, SecureBrokerError) else group
