"""Listing, replaying and purging dead letters."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import Struct, structs

from ..records import payload_of
from .calls import Answer, Call, shown
from .link import Link

ROWS = 50  # that the page shows at once
MAX_REASONS = 5  # of those that a replay keeps; the rest are counted


class Selection(Struct):
    topic: str = "#"
    reason: str = ""
    after: int = 0
    before: int | None = None


class Letters:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.calls = {
            "letters": Call(Selection, self._list),
            "letters/replay": Call(Selection, self._replay),
            "letters/purge": Call(Selection, self._purge),
        }

    async def _pages(self, verb: str, selection: Selection) -> AsyncGenerator[Answer, None]:
        """A list goes from the newest, and a replay from the oldest, so that messages keep their order."""
        is_list = verb == "list"
        wanted = structs.asdict(selection) | {"newest_first": is_list}
        while True:
            yield (page := await self._link.ask(f"dead-letters/{verb}", **wanted))
            if page["reached"] is None:
                return
            wanted["before"] = wanted["before"] or page["newest"] + 1
            wanted["before" if is_list else "after"] = page["reached"]

    async def _list(self, selection: Selection) -> Answer:
        letters: list[Answer] = []
        async with aclosing(self._pages("list", selection)) as pages:
            async for page in pages:
                if len(letters := letters + page["letters"]) > ROWS:
                    break
        rows = [_row(letter) for letter in letters[:ROWS]]
        total = sum(each["count"] for each in page["totals"].values())
        return {"letters": rows, "has_more": len(letters) > ROWS, "total": total, "newest": page["newest"]}

    async def _replay(self, selection: Selection) -> Answer:
        replayed, kept, reasons = 0, 0, dict[str, None]()
        async for page in self._pages("replay", selection):
            replayed, kept = replayed + page["replayed"], kept + len(page["kept"])
            if len(reasons) < MAX_REASONS:
                reasons |= dict.fromkeys(each["reason"] for each in page["kept"])
        return {"replayed": replayed, "kept": kept, "reasons": list(reasons)[:MAX_REASONS]}

    async def _purge(self, selection: Selection) -> Answer:
        return {"purged": sum([page["purged"] async for page in self._pages("purge", selection)])}


def _row(letter: Answer) -> Answer:
    facts = {
        key: letter.get(key) for key in ("id", "kind", "identity", "client_id", "time", "topic", "reason", "group")
    }
    return facts | {"payload": shown(payload_of(letter), letter["payload_bytes"])}
