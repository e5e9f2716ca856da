"""Puts changed files in force while the broker runs. What does not load leaves the last good version in force."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ..config.stamps import Stamps, recording, stamp_of
from ..errors import ConfigError
from ..logs import log, printable, quoted
from .control import Operation

T = TypeVar("T")

POLL_S = 0.25  # by asking, as notifications miss swapped links and some mounted folders
STILL_S = 1.0  # files are read once they have not changed for this long, so never in the middle of being saved
MAX_LOGGED_WARNINGS = 20  # of one load; the rest are counted


class Outcome(Struct):
    name: str
    loaded: bool
    detail: str
    """What is now in force, or else why it is not."""
    warnings: Sequence[str] = ()

    def log(self) -> None:
        if self.loaded:
            log.info("reloaded %s", self.detail)
            log_warnings(self.warnings)
        else:
            log.error("kept the last good %s: %s", self.name, printable(self.detail, 4000))


def log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:MAX_LOGGED_WARNINGS]:
        log.warning("%s", warning)
    if len(warnings) > MAX_LOGGED_WARNINGS:
        log.warning("and %d more warnings; 'securebroker check' lists them", len(warnings) - MAX_LOGGED_WARNINGS)


class Reloadable(Generic[T]):
    """Something that is made from files. Creating it loads it, and raises ConfigError if that fails."""

    name: str

    def __init__(self) -> None:
        self.on_change: Callable[[T], None] = lambda _: None
        self._stamps: Stamps = {}
        with recording(self._stamps):
            self.value = self.load()

    def load(self) -> T:
        raise NotImplementedError

    def report(self) -> tuple[str, Sequence[str]]:
        """What is in force, and the warnings about it."""
        raise NotImplementedError

    def vet(self, fresh: T) -> None:
        """Raises ConfigError for what loads, but is too likely an accident to take unless somebody asks."""

    def changes(self) -> Stamps | None:
        """The state of its files, if that is not what it last tried to load."""
        now = {path: stamp_of(path) for path in self._stamps}
        return None if now == self._stamps else now

    async def reload(self, *, asked: bool) -> Outcome | None:
        """None if nobody asked, and a file changed again while it was being read."""
        self._stamps = {}
        try:
            with recording(self._stamps):
                fresh = await asyncio.to_thread(self.load)
            if not asked:
                if await asyncio.to_thread(self.changes):
                    return None
                self.vet(fresh)
        except ConfigError as error:
            return Outcome(self.name, False, str(error))
        except Exception as bug:  # no file is worth the connections of every client
            log.exception("loading the %s failed", self.name)
            return Outcome(self.name, False, f"an internal error: {bug!r}")
        self.value = fresh
        self.on_change(fresh)
        return Outcome(self.name, True, *self.report())


class _NoArguments(Struct, forbid_unknown_fields=True):
    pass


class Reloader:
    """Each part stands alone: a broken one never holds up another."""

    def __init__(self, parts: Sequence[Reloadable[Any]], hang_up: asyncio.Event) -> None:
        """Setting `hang_up` reloads everything."""
        self.table = {"reload": Operation(_NoArguments, self._on_request)}
        self._locks = {part: asyncio.Lock() for part in parts}
        self._hang_up = hang_up

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in self._locks:
                tasks.create_task(self._watch(part))
            while await self._hang_up.wait():
                self._hang_up.clear()
                await self._reload_all("SIGHUP")

    async def _on_request(self, _: _NoArguments, admin: str) -> dict[str, Any]:
        return {"parts": await self._reload_all(quoted(admin))}

    async def _reload_all(self, who: str) -> list[Outcome]:
        async def reload(part: Reloadable[Any]) -> Outcome | None:
            async with self._locks[part]:
                return await _logged(part, asked=True)

        log.info("%s asks for a reload", who)
        return [outcome for outcome in await asyncio.gather(*map(reload, self._locks)) if outcome]

    async def _watch(self, part: Reloadable[Any]) -> None:
        clock = asyncio.get_running_loop().time
        seen, seen_at = None, clock()
        while True:
            await asyncio.sleep(POLL_S)
            async with self._locks[part]:
                if (changes := await asyncio.to_thread(part.changes)) != seen:
                    seen, seen_at = changes, clock()
                elif changes and clock() - seen_at >= STILL_S:
                    await _logged(part, asked=False)


async def _logged(part: Reloadable[Any], *, asked: bool) -> Outcome | None:
    if outcome := await part.reload(asked=asked):
        outcome.log()
    return outcome
