"""One run of a broker: from opening the store, through listening, to the last commit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from ..config.settings import Settings, format_address
from ..core.hub import TICK_S, Hub
from ..core.quotas import Quotas
from ..errors import SecureBrokerError
from ..logs import ThrottledLog, log
from ..security.identity import ANONYMOUS
from ..store.interface import Store
from ..store.sqlite import SqliteStore
from .channel import LINGER_S, Doorway
from .control import Desk, LetterOperations, RetainedOperations
from .listeners import Listener
from .mqtt_adapter import MqttAdapter
from .parts import Line, Rules
from .reload import Reloadable, Reloader, log_warnings


class Service:
    def __init__(self, settings: Settings, constraints: str | None = None) -> None:
        """`constraints` is the text to use for that file. Raises ConfigError. Touches neither the store nor a port."""
        self.settings = settings
        self._rules = Rules(settings, constraints)
        self.listeners = [Listener(listener) for listener in settings.listeners]
        self._parts: list[Reloadable[Any]] = [self._rules]
        self._parts += [listener.certificates for listener in self.listeners if listener.certificates]
        self._parts += [Line(settings.source)] if settings.source else []
        limits = settings.limits
        self._quotas = Quotas(
            max_dead_letters=limits.max_dead_letters, max_dead_letter_bytes=limits.max_dead_letter_bytes
        )

    @property
    def warnings(self) -> list[str]:
        return self.settings.warnings + [warning for part in reversed(self._parts) for warning in part.report()[1]]

    def describe(self) -> Iterator[str]:
        """The configuration and the rules as understood, a line each."""
        settings = self.settings
        if settings.source:
            yield f"configuration: {settings.source}"
        yield from map(str, self.listeners)
        yield f"store: {settings.data}"
        yield f"limits: {settings.limits}"
        yield f"administrators: {', '.join(settings.admins)}"
        yield self._rules.report()[0]
        for block in self._rules.value.blocks:
            yield f"  {block.filter}"
            lines = sorted([*((rule.line, rule.text) for rule in block.rules), *block.modifiers], key=itemgetter(0))
            yield from (f"    {text}  (line {line})" for line, text in lines)

    async def run(
        self, stop: asyncio.Event, hang_up: asyncio.Event, on_ready: Callable[[], object] = lambda: None
    ) -> None:
        """Serves until `stop` is set, and reloads whenever `hang_up` is.

        Raises SecureBrokerError if it cannot start, or if the store fails.
        """
        if self.settings.source:
            log.info("configuration: %s", self.settings.source)
        log.info("%s", self._rules.report()[0])
        log.info("no access rules: every admitted client may use every topic")
        log_warnings(self.warnings)
        store = SqliteStore(self.settings.data)
        try:
            hub = Hub(store, await store.open(), self._rules.value, time.time, self._quotas)
            self._rules.on_change = hub.enforce
            log.info("store: %s (durable sessions: %d)", store.path, len(hub.sessions))
            await self._serve(hub, store, Reloader(self._parts, hang_up), stop, on_ready)
        except BaseExceptionGroup as group:
            raise _sole_failure(group) from None
        finally:
            await store.close()
        log.info("stopped")

    async def _serve(
        self, hub: Hub, store: Store, reloader: Reloader, stop: asyncio.Event, on_ready: Callable[[], object]
    ) -> None:
        limits = self.settings.limits
        faults = ThrottledLog("requests were refused or connections closed")
        doorway = Doorway(limits.max_connections, partial(MqttAdapter, hub=hub, limits=limits, faults=faults))
        try:
            for listener in self.listeners:
                await listener.open(doorway)
            operations = reloader.table | LetterOperations(hub, store).table | RetainedOperations(hub, store).table
            desk = Desk(hub, self._admins(), operations)
            hub.dispatcher.on_request = desk.accept
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(hub.journal.run())
                chores = [tasks.create_task(chore) for chore in (_tick(hub), desk.run(), reloader.run())]
                for listener in self.listeners:
                    log.info("listening on %s", format_address(listener.host, listener.port))
                on_ready()
                await stop.wait()
                for chore in chores:
                    chore.cancel()
                self._stop_accepting(doorway)
                for channel in list(doorway.channels):
                    channel.shut_down()
                hub.stop()
            with suppress(TimeoutError):
                await asyncio.wait_for(doorway.empty.wait(), LINGER_S)
        finally:  # after a failure, whatever is unanswered stays so
            self._stop_accepting(doorway)
            for channel in list(doorway.channels):
                channel.abort()
            await doorway.empty.wait()
            faults.flush()
            doorway.refusals.flush()

    def _admins(self) -> set[str]:
        first, *others = self.listeners
        is_local_only = not others and first.is_loopback and not first.settings.tls
        return {ANONYMOUS} if is_local_only else set(self.settings.admins)

    def _stop_accepting(self, doorway: Doorway) -> None:
        doorway.accepting = False
        for listener in self.listeners:
            listener.close()


async def _tick(hub: Hub) -> None:
    while True:
        await asyncio.sleep(TICK_S)
        hub.tick()


def _sole_failure(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """An error that users are meant to see, freed from its task groups. A bug keeps them, for the traceback."""
    first: BaseException = group
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    return first if isinstance(first, SecureBrokerError) else group
