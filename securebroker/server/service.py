"""One run of a broker: from opening the store, through listening, to the last commit."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter

from ..config.settings import Settings, format_address
from ..constraints import Constraints
from ..core.hub import TICK_S, Hub
from ..core.quotas import Quotas
from ..errors import SecureBrokerError
from ..logs import ThrottledLog, log
from ..store.sqlite import SqliteStore
from .channel import LINGER_S, Doorway
from .listeners import Listener
from .mqtt_adapter import MqttAdapter


class Service:
    def __init__(self, settings: Settings, constraints: Constraints, quotas: Quotas | None = None) -> None:
        """Raises ConfigError for certificates that cannot be used. Touches neither the store nor a port."""
        self.settings = settings
        self.constraints = constraints
        self.listeners = [Listener(listener) for listener in settings.listeners]
        self._quotas = quotas or Quotas()

    @property
    def warnings(self) -> list[str]:
        doubts = [listener.doubt for listener in self.listeners if listener.doubt]
        return self.settings.warnings + doubts + self.constraints.warnings

    def describe(self) -> Iterator[str]:
        """The configuration and the rules as understood, a line each."""
        settings = self.settings
        if settings.source:
            yield f"configuration: {settings.source}"
        yield from map(str, self.listeners)
        yield f"store: {settings.data}"
        yield f"limits: {settings.limits}"
        yield f"constraints: {self.constraints.source} ({self.constraints.summary()})"
        for block in self.constraints.blocks:
            yield f"  {block.filter}"
            lines = sorted([*((rule.line, rule.text) for rule in block.rules), *block.modifiers], key=itemgetter(0))
            yield from (f"    {text}  (line {line})" for line, text in lines)

    async def run(self, stop: asyncio.Event, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serves until `stop` is set. Raises SecureBrokerError if it cannot start, or if the store fails."""
        if self.settings.source:
            log.info("configuration: %s", self.settings.source)
        log.info("constraints: %s (%s)", self.constraints.source, self.constraints.summary())
        log.info("no access rules: every admitted client may use every topic")
        for warning in self.warnings:
            log.warning("%s", warning)
        store = SqliteStore(self.settings.data)
        try:
            hub = Hub(store, await store.open(), self.constraints, time.time, self._quotas)
            log.info("store: %s (durable sessions: %d)", store.path, len(hub.sessions))
            await self._serve(hub, stop, on_ready)
        except BaseExceptionGroup as group:
            raise _sole_failure(group) from None
        finally:
            await store.close()
        log.info("stopped")

    async def _serve(self, hub: Hub, stop: asyncio.Event, on_ready: Callable[[], object]) -> None:
        limits = self.settings.limits
        faults = ThrottledLog("requests were refused or connections closed")
        doorway = Doorway(limits.max_connections, partial(MqttAdapter, hub=hub, limits=limits, faults=faults))
        try:
            for listener in self.listeners:
                await listener.open(doorway)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(hub.journal.run())
                ticker = tasks.create_task(_tick(hub))
                for listener in self.listeners:
                    log.info("listening on %s", format_address(listener.host, listener.port))
                on_ready()
                await stop.wait()
                ticker.cancel()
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
