"""All that follows from a topic alone, worked out once and cached."""

from msgspec import Struct

from ..constraints import Constraints, Rule
from ..logs import quoted
from ..mqtt.reasons import Reason
from ..security.access import Access, Permit
from ..topics import has_wildcards, topic_problem
from .delivery import Interest
from .streams import Stream, Streams, Subscriber

ROUTE_BYTES = 400  # what an entry of the cache costs beyond its topic and its audience; each permit costs as much again
LISTENER_BYTES = 64


class Verdict(Struct, frozen=True):
    code: Reason
    reason: str = ""


FOR_THE_BROKER = Verdict(Reason.NOT_AUTHORIZED, "$CONTROL/ is reserved for the requests of administrators")


class Route(Struct):
    barred: Verdict | None
    """Why no client may publish here."""
    writers: Permit | None
    readers: Permit | None
    """None is everybody."""
    rules: tuple[Rule, ...]
    streams: list[Stream]
    audience: list[tuple[Subscriber, Interest]]
    """The connected subscribers that may read it."""

    def leads_where(self, other: "Route") -> bool:
        """Under access rules, topics with the same streams can have different audiences."""
        return self.streams == other.streams and (not self.readers or self.audience == other.audience)


class Routes:
    def __init__(self, constraints: Constraints, streams: Streams, max_bytes: int) -> None:
        self.cache: dict[str, Route] = {}
        self.access: Access | None = None
        self._constraints = constraints
        self._streams = streams
        self._max_bytes = max_bytes
        self._bytes = 0
        streams.watch(self._forget)

    def enforce(self, constraints: Constraints) -> None:
        self._constraints = constraints
        self._forget("#")

    def admit(self, access: Access | None) -> None:
        self.access = access
        self._forget("#")

    def resolve(self, topic: str) -> Route:
        if route := self.cache.get(topic):
            return route
        streams = self._streams.matching(topic)
        interests: dict[Subscriber, list[Interest]] = {}
        for stream in streams:
            for cursor in stream.readers:
                interests.setdefault(cursor.subscriber, []).append(cursor.interest)
        writers = self.access.permit("publish", topic) if self.access else None
        readers = self.access.permit("subscribe", topic) if self.access else None
        audience = [
            (subscriber, Interest.merge(overlapping))
            for subscriber, overlapping in interests.items()
            if not readers or readers.admits(subscriber.identity)
        ]
        route = Route(barred(topic), writers, readers, self._constraints.rules_for(topic), streams, audience)
        if self._bytes > self._max_bytes:
            self._forget("#")
        self._bytes += ROUTE_BYTES * (3 if self.access else 1) + len(topic) + LISTENER_BYTES * len(audience)
        self.cache[topic] = route
        return route

    def _forget(self, topic_filter: str) -> None:
        # Devices that come and go mostly subscribe to a topic of their own, which leaves the others cached.
        if has_wildcards(topic_filter):
            self.cache.clear()
            self._bytes = 0
        else:
            self.cache.pop(topic_filter, None)


def not_granted(identity: str, verb: str, topic: str) -> Verdict:
    return Verdict(Reason.NOT_AUTHORIZED, f"the access rules do not let {quoted(identity)} {verb} to {quoted(topic)}")


def barred(topic: str) -> Verdict | None:
    if problem := topic_problem(topic):
        return Verdict(Reason.TOPIC_NAME_INVALID, f"{quoted(topic)} is not a topic: {problem}")
    root = topic.partition("/")[0]
    if root == "$share":
        return Verdict(Reason.TOPIC_NAME_INVALID, "$share/ is for subscribing; publish to the topic itself")
    if root == "$SYS":
        return Verdict(Reason.NOT_AUTHORIZED, "$SYS/ is reserved for the broker")
    return FOR_THE_BROKER if root == "$CONTROL" else None
