"""Topics by level, with the last value of each, within a bound. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator
from heapq import nsmallest
from itertools import islice
from typing import NamedTuple

from ..topics import covers, filter_problem, has_wildcards
from .calls import SHOWN_BYTES, Answer, shown

MAX_BYTES = 64 * 2**20  # beyond this, new topics are left out, and values are cut to their previews
NODE_BYTES = 500  # what a level costs beyond its name and its value
PREVIEW_BYTES = 80
CHILDREN = 100  # that are shown of one level, until more are asked for
MAX_ROWS = 1500  # over all levels; a search finds the rest


class Value(NamedTuple):
    start: bytes
    size: int
    time: float
    sender: str


class Node:
    __slots__ = ("children", "count", "is_topic", "topics", "value")

    def __init__(self) -> None:
        self.children: dict[str, Node] = {}
        self.is_topic = False
        self.topics = 0
        """How many there are below it."""
        self.value: Value | None = None
        self.count = 0
        """Of its messages."""


class Tree:
    def __init__(self) -> None:
        self.is_full = False
        self._root = Node()
        self._topics: dict[str, Node] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._topics)

    def note(self, topic: str, payload: bytes, time: float, sender: str, is_retained: bool) -> None:
        if not (node := self._topics.get(topic) or self.add(topic)):
            return
        start = payload[: SHOWN_BYTES if self._bytes < MAX_BYTES else PREVIEW_BYTES]
        old, node.value = node.value, Value(start, len(payload), time, sender)
        self._bytes += len(start) + len(sender) - (len(old.start) + len(old.sender) if old else 0)
        node.count += old != node.value or not is_retained  # a retained one comes again with each subscription

    def add(self, topic: str) -> Node | None:
        if topic in self._topics:
            return self._topics[topic]
        if self._bytes >= MAX_BYTES:
            self.is_full = True
            return None
        node = self._root
        for level in topic.split("/"):
            node.topics += 1
            if level not in node.children:
                node.children[level] = Node()
                self._bytes += NODE_BYTES
            node = node.children[level]
        self._bytes += 2 * len(topic)
        node.is_topic, self._topics[topic] = True, node
        return node

    def remove(self, topic: str) -> None:
        if not (gone := self._topics.pop(topic, None)):
            return
        self._bytes -= 2 * len(topic) + (len(gone.value.start) + len(gone.value.sender) if gone.value else 0)
        self.is_full = False
        gone.is_topic, gone.value, gone.count = False, None, 0
        path, levels = [self._root], topic.split("/")
        for level in levels:
            path[-1].topics -= 1
            path.append(path[-1].children[level])
        for parent, level, node in reversed(list(zip(path, levels, path[1:], strict=False))):
            if not node.is_topic and not node.children:
                del parent.children[level]
                self._bytes -= NODE_BYTES

    def last(self, topic: str) -> Answer | None:
        if not (node := self._topics.get(topic)) or not (value := node.value):
            return None
        facts = {"time": value.time, "sender": value.sender, "count": node.count}
        return facts | {"payload": shown(value.start, value.size)}

    def search(self, part: str) -> list[Answer]:
        """By a filter, or by any part of the name."""
        folded, is_filter = part.casefold(), has_wildcards(part) and not filter_problem(part)

        def is_wanted(topic: str) -> bool:
            return covers(part, topic) if is_filter else folded in topic.casefold()

        found = nsmallest(CHILDREN + 1, filter(is_wanted, self._topics), _numbers_in_order)
        rows = [_row(topic, topic, 0, self._topics[topic]) | {"topics": 0} for topic in found[:CHILDREN]]
        return rows + [{"path": "", "depth": 0, "more": None}] * (len(found) > CHILDREN)

    def rows(self, opened: Collection[str], longer: Collection[str]) -> list[Answer]:
        """What shows with these paths `opened`. A level is as much `longer` as its prefix is in there often."""
        return list(islice(self._walk(opened, Counter(longer)), MAX_ROWS))

    def _walk(self, opened: Collection[str], longer: Counter[str]) -> Iterator[Answer]:
        def level(node: Node, prefix: str, depth: int) -> list[tuple[Answer, Node | None]]:
            names = nsmallest(CHILDREN * (1 + longer[prefix]), node.children, _numbers_in_order)
            more = {"path": prefix, "depth": depth, "more": len(node.children) - len(names)}
            rows = [(_row(prefix + name, name, depth, node.children[name]), node.children[name]) for name in names]
            return [*[(more, None)] * bool(more["more"]), *reversed(rows)]

        waiting = level(self._root, "", 0)
        while waiting:
            row, node = waiting.pop()
            yield row
            if node and row["path"] in opened:
                waiting += level(node, f"{row['path']}/", row["depth"] + 1)


def _numbers_in_order(name: str) -> tuple[str, int, str]:
    return name.rstrip("0123456789"), len(name), name


def _row(path: str, name: str, depth: int, node: Node) -> Answer:
    payload = node.value and shown(node.value.start, node.value.size, PREVIEW_BYTES)
    return {
        "path": path,
        "name": name,
        "depth": depth,
        "is_topic": node.is_topic,
        "topics": node.topics,
        "payload": payload,
    }
