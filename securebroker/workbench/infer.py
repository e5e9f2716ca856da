"""Writes blocks that accept all of some traffic.

A sample says little about tomorrow's values, so ranges go into comments, sizes get room, and a rule that excludes
more than a wrong type takes a number of messages to back it.
"""

from collections.abc import Iterator

from ..config.lists import write_item, write_list
from ..constraints.fields import FieldPath, write_path
from ..constraints.readers import show_json
from ..errors import SecureBrokerError
from ..topics import TopicTree
from .folding import fold
from .shapes import MAX_WORDS, Shape, Values

MAX_TOPICS = 100_000  # each takes memory, so one more is an error
MESSAGES_FOR_REQUIRED = 3
MESSAGES_FOR_ENUM = 10
MESSAGES_FOR_INT = 20  # many encoders write 21.0 as 21
LENGTH_MARGIN = 4  # max_length is at least this many times the longest payload

_JSON = {"int", "float", "bool", "object", "array", "json"}
_TYPES = {  # the kinds of payload that each accepts, narrowest first
    "type=float": {"int", "float", "loose number"},
    "type=bool": {"bool"},
    "type=object": {"object"},
    "type=array": {"array"},
    "type=json": _JSON,
    "type=text": {*_JSON, "loose number", "text", "empty"},
}


class TooManyTopics(SecureBrokerError):
    pass


class Sample:
    def __init__(self, watched: str) -> None:
        self.count = 0
        self._watched = watched
        self._shapes: dict[str, Shape] = {}

    def add(self, topic: str, payload: bytes) -> None:
        if topic not in self._shapes and len(self._shapes) >= MAX_TOPICS:
            raise TooManyTopics(f"there are more than {MAX_TOPICS} topics; take a narrower filter, or fewer messages")
        self._shapes.setdefault(topic, Shape()).add(payload)
        self.count += 1

    def blocks(self, *, warn: bool) -> Iterator[str]:
        """The lines of a constraints file."""
        groups = dict(fold(self._shapes, self._watched))
        excepts = _excepts(groups)
        for topic_filter, topics in groups.items():
            shape = Shape()
            for topic in topics:
                shape.merge(self._shapes[topic])
            yield f"# {_counted(shape.payloads.kinds.total(), 'message')} on {_counted(len(topics), 'topic')}"
            yield write_item(topic_filter)
            yield "{"
            if warn:
                yield "    mode=warn"
            yield from (f"    except={write_list([other])}" for other in excepts[topic_filter])
            yield from (f"    {rule}" for rule in _rules(shape))
            yield "}"


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _excepts(groups: dict[str, list[str]]) -> dict[str, dict[str, None]]:
    """For each filter, the others whose topics it would match."""
    tree: TopicTree[str] = TopicTree()
    for topic_filter in groups:
        tree.put(topic_filter, topic_filter)
    excepts: dict[str, dict[str, None]] = {topic_filter: {} for topic_filter in groups}
    for own, topics in groups.items():
        for other in {other for topic in topics for other in tree.matching(topic, hide_dollar=False)} - {own}:
            excepts[other][own] = None
    return excepts


def _rules(shape: Shape) -> Iterator[str]:
    kinds = shape.payloads.kinds
    rule, also = _type_of(shape)
    words = _words(shape, set(kinds))
    if rule == "type=text" and words and 2 <= len(words) <= kinds.total() / 3 and kinds.total() >= MESSAGES_FOR_ENUM:
        yield f"enum={write_list(words)}"
        return
    if rule == "type=float":
        yield f"type={_number_type(shape.payloads)}{_seen(shape.payloads)}"
    elif rule:
        yield rule
    if rule == "type=object":
        yield from _field_rules(shape)
    if rule not in ("type=float", "type=bool"):
        kib = 1 << ((LENGTH_MARGIN * shape.longest - 1) // 1024).bit_length() if shape.longest else 1
        yield f"max_length={kib}KiB  # seen up to {_counted(shape.longest, 'byte')}"
    if also:
        yield f"also={write_list(also)}"


def _type_of(shape: Shape) -> tuple[str | None, list[str]]:
    """The narrowest rule that accepts at least half of the payloads, and the few others."""
    kinds = shape.payloads.kinds
    for rule, accepted in ({kind: {kind} for kind in kinds if kind.startswith("class=")} | _TYPES).items():
        count = sum(kinds[kind] for kind in accepted)
        others = _words(shape, kinds.keys() - accepted)
        if count and 2 * count >= kinds.total() - kinds["empty"] and others is not None:
            return rule, others
    return None, []


def _words(shape: Shape, kinds: set[str]) -> list[str] | None:
    """Every payload of these kinds, if they are few."""
    known = [shape.words[kind] for kind in kinds]
    words = sorted(word for some in known for word in some or ())
    return None if None in known or len(words) > MAX_WORDS else words


def _number_type(values: Values) -> str:
    is_whole = not values.kinds.keys() & {"float", "loose number"} and values.kinds["int"] >= MESSAGES_FOR_INT
    return "int" if is_whole and values.low < values.high else "float"


def _seen(values: Values) -> str:
    return f"  # seen {show_json(values.low)}..{show_json(values.high)}"


def _field_rules(shape: Shape) -> Iterator[str]:
    def is_object(path: FieldPath) -> bool:
        return path in shape.fields and list(shape.fields[path].kinds) == ["object"]

    # A rule on a.b refuses an `a` that is no object.
    fields = {p: values for p, values in shape.fields.items() if all(is_object(p[:n]) for n in range(1, len(p)))}
    parents = {path[:-1] for path in fields}
    for path, values in fields.items():
        name = "field" + write_path(path, after_a_name=True)
        if values.kinds.keys() <= {"int", "float"}:
            yield f"{name}={_number_type(values)}{_seen(values)}"
        elif len(values.kinds) == 1 and path not in parents:
            yield f"{name}={next(iter(values.kinds))}"
    objects = shape.payloads.kinds["object"]
    always = [path for path, values in fields.items() if values.kinds.total() == objects >= MESSAGES_FOR_REQUIRED]
    if leaves := [path for path in always if not any(other[:-1] == path for other in always)]:
        yield f"required={','.join(map(write_path, leaves))}"
