"""Finds the levels of topics that name a device, and folds them into `+`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from .shapes import Shape, is_writable

Levels = tuple[str, ...]
Outline = dict[Levels, str | None]
"""The topics under one name, by their further levels, with the family of their payloads."""

_SURE_ID = re.compile(r"[0-9]+|(?=.*[0-9])(?:0x)?[0-9a-f:-]{8,}", re.IGNORECASE)
_LIKELY_ID = re.compile(r"[0-9]")


def fold(shapes: Mapping[str, Shape], watched: str) -> Iterator[tuple[str, list[str]]]:
    """Filters, each with its topics. A filter may match the topics of another too, but never the other way round.

    The filter that was `watched` is a hint: its names stay, and its + are likely devices.
    """
    by_levels = {tuple(topic.split("/")): shape for topic, shape in shapes.items()}
    for levels, topics in _Folder(by_levels, watched.removesuffix("#").split("/")).under((), sorted(by_levels)):
        yield "/".join(levels), ["/".join(topic) for topic in topics]


class _Folder:
    def __init__(self, shapes: dict[Levels, Shape], hints: list[str]) -> None:
        self._shapes = shapes
        self._hints = hints

    def under(self, prefix: Levels, topics: list[Levels]) -> Iterator[tuple[Levels, list[Levels]]]:
        depth = len(prefix)
        if ended := [topic for topic in topics if len(topic) == depth]:
            yield prefix, ended
        branches: dict[str, list[Levels]] = {}
        for topic in topics:
            if len(topic) > depth:
                branches.setdefault(topic[depth], []).append(topic)
        devices = self._devices(prefix, branches) | {name for name in branches if not is_writable(name)}
        if devices:
            yield from self.under((*prefix, "+"), [topic for name in sorted(devices) for topic in branches.pop(name)])
        for name, branch in branches.items():
            yield from self.under((*prefix, name), branch)

    def _devices(self, prefix: Levels, branches: dict[str, list[Levels]]) -> set[str]:
        depth = len(prefix)
        hint = self._hints[depth] if depth < len(self._hints) else ""
        if hint not in ("", "+"):
            return set()
        outlines = {name: self._outline(branch, depth) for name, branch in branches.items()}
        twins = Counter(frozenset(outline.items()) for outline in outlines.values())

        def is_sure(name: str) -> bool:
            return (hint == "+" and () not in outlines[name]) or bool(depth and _SURE_ID.fullmatch(name))

        def is_likely(name: str) -> bool:
            outline = outlines[name]
            alike = twins[frozenset(outline.items())]
            if list(outline) != [()]:
                return bool(_LIKELY_ID.search(name)) or alike >= (2 if depth else 3)
            # A last level is more often a measure, such as temp or co2, above all when a device has been named.
            is_state = outline[()] == "object" and alike >= 3
            return depth > 0 and "+" not in prefix and (is_state or (bool(_LIKELY_ID.search(name)) and alike >= 2))

        candidates = [name for name in outlines if is_sure(name) or is_likely(name)]
        candidates.sort(key=lambda name: -twins[frozenset(outlines[name].items())])
        common: Outline = {}
        devices = {name for name in candidates if _join(common, outlines[name])}
        if len(devices) < 2 and not any(map(is_sure, devices)):
            return set()
        # One that has only some of the others' topics is a device too.
        rest = [name for name in outlines if name not in devices and outlines[name].keys() <= common.keys() - {()}]
        return devices | {name for name in rest if _join(common, outlines[name])}

    def _outline(self, branch: list[Levels], depth: int) -> Outline:
        return {
            tuple("+" if _SURE_ID.fullmatch(level) else level for level in topic[depth + 1 :]): self._shapes[
                topic
            ].family
            for topic in branch
        }


def _join(common: Outline, outline: Outline) -> bool:
    """Adds `outline`, unless it has other payloads on one of the same topics."""
    known = {levels: family for levels, family in outline.items() if family}
    if any(common.get(levels) not in (None, family) for levels, family in known.items()):
        return False
    common |= {levels: None for levels in outline if levels not in common} | known
    return True
