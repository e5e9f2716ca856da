"""Topic names and filters (MQTT 5 section 4.7), and a trie that matches one kind against many of the other."""

from collections.abc import Iterator
from itertools import count, zip_longest
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_BYTES = 8192  # a topic is kept with every message and in every cache; a longer topic or filter is refused
MAX_LEVELS = 200  # each level can cost a trie node; a deeper topic or filter is refused
SEARCH_STEPS = 100
SHARE = "$share/"


def topic_problem(topic: str) -> str | None:
    """Why nothing can be published to `topic`, if that is so."""
    if "+" in topic or "#" in topic:
        return "+ and # are wildcards, which only a subscription may use"
    return _text_problem(topic)


def filter_problem(topic_filter: str) -> str | None:
    """Why `topic_filter` is no filter, if that is so."""
    levels = topic_filter.split("/")
    if "#" in levels[:-1] or any("#" in level and level != "#" for level in levels):
        return "# must be the whole last level, as in sensors/#"
    if any("+" in level and level != "+" for level in levels):
        return "+ must be a whole level, as in sensors/+/temp"
    return _text_problem(topic_filter)


def level_problem(name: str) -> str | None:
    """Why `name` cannot be one whole level, as a group's name must, if that is so. [MQTT-4.8.2-1..2]"""
    return "it holds /, + or #" if set(name) & set("/+#") else _text_problem(name)


def shared(group: str, topic_filter: str) -> str:
    return f"{SHARE}{group}/{topic_filter}"


def split_shared(topic_filter: str) -> tuple[str | None, str]:
    """The group, if any, and the filter for the topics themselves."""
    if not topic_filter.startswith(SHARE):
        return None, topic_filter
    group, _, rest = topic_filter.removeprefix(SHARE).partition("/")
    return group, rest


def _text_problem(text: str) -> str | None:
    if not text:
        return "it is empty"
    if "\0" in text:
        return "it holds a NUL character"
    if text.count("/") >= MAX_LEVELS:
        return f"it has more than {MAX_LEVELS} levels"
    try:
        return f"it is longer than {MAX_BYTES} bytes" if len(text.encode()) > MAX_BYTES else None
    except UnicodeEncodeError:
        return "it is not valid Unicode"


def has_wildcards(topic_filter: str) -> bool:
    return "+" in topic_filter or "#" in topic_filter


def matches(topic_filter: str, topic: str) -> bool:
    """Whether a subscription to `topic_filter` receives `topic`."""
    if topic.startswith("$") and topic_filter.startswith(("+", "#")):  # [MQTT-4.7.2-1]
        return False
    return covers(topic_filter, topic)


def covers(wide: str, narrow: str) -> bool:
    """Whether the filter `wide` takes in all of `narrow`, a topic or a filter. `$` is not special here."""
    wanted, given = wide.split("/"), narrow.split("/")
    for depth, level in enumerate(wanted):
        if level == "#":
            return True
        if depth == len(given) or given[depth] == "#" or level not in ("+", given[depth]):
            return False
    return len(wanted) == len(given)


def intersection(first: str, second: str) -> str | None:
    """The filter for the topics that match both, if there are any. `$` is not special here."""
    left, right, common = first.split("/"), second.split("/"), list[str]()
    for a, b in zip_longest(left, right):
        if "#" in (a, b):
            return "/".join(common + (right if a == "#" else left)[len(common) :]) or None
        if a is None or b is None or (a != b and "+" not in (a, b)):
            return None
        common.append(b if a == "+" else a)
    return "/".join(common)


class _Node(Generic[T]):
    __slots__ = ("children", "value")

    def __init__(self) -> None:
        self.children: dict[str, _Node[T]] = {}
        self.value: T | None = None


class TopicTree(Generic[T]):
    """A mapping whose keys are all filters (see `matching`) or all topics (see `selected_by`)."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def get(self, key: str) -> T | None:
        node = self._root
        for level in key.split("/"):
            if level not in node.children:
                return None
            node = node.children[level]
        return node.value

    def put(self, key: str, value: T) -> None:
        node = self._root
        for level in key.split("/"):
            if level not in node.children:
                node.children[level] = _Node()
            node = node.children[level]
        node.value = value

    def remove(self, key: str) -> None:
        """Removes a key that is present, and the nodes that only it needed."""
        levels = key.split("/")
        path = [self._root]
        for level in levels:
            path.append(path[-1].children[level])
        node = path.pop()
        node.value = None
        while path and node.value is None and not node.children:
            node = path.pop()
            del node.children[levels.pop()]

    def matching(self, topic: str, *, hide_dollar: bool = True) -> list[T]:
        """The values whose filter matches `topic`. With `hide_dollar`, a leading wildcard skips `$` topics."""
        found: list[_Node[T]] = []
        nodes = [self._root]
        wild = not (hide_dollar and topic.startswith("$"))
        for level in topic.split("/"):
            deeper = []
            for node in nodes:
                children = node.children
                if level in children and level not in ("+", "#"):
                    deeper.append(children[level])
                if wild and "+" in children:
                    deeper.append(children["+"])
                if wild and "#" in children:
                    found.append(children["#"])
            nodes, wild = deeper, True
        for node in nodes:
            found.append(node)
            if "#" in node.children:  # a/# matches a
                found.append(node.children["#"])
        return [node.value for node in found if node.value is not None]

    def selected_by(self, topic_filter: str) -> Iterator[T | None]:
        """The values whose topic matches `topic_filter`, lazily. The tree may change between two of them.

        A None comes now and then, so that a long search with few finds can be interrupted too.
        """
        levels = topic_filter.split("/")
        # Siblings share an entry. One for each would set off the garbage collector, which stalls every client.
        stack = [([self._root], 0)]
        for steps in count(1):
            if not stack:
                return
            if steps % SEARCH_STEPS == 0:
                yield None
            siblings, depth = stack[-1]
            node = siblings.pop()
            if not siblings:
                stack.pop()
            level = levels[depth] if depth < len(levels) else None
            if level in (None, "#") and node.value is not None:
                yield node.value
            if level in ("+", "#"):
                hides = node is self._root
                children = [each for name, each in reversed(node.children.items()) if not (hides and name[:1] == "$")]
                stack += [(children, depth + (level == "+"))] if children else []
            elif level is not None and level in node.children:
                stack.append(([node.children[level]], depth + 1))
