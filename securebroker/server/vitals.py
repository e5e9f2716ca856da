"""The broker's figures, which `status`, $SYS and /metrics all show."""

import math
import time
from collections import Counter

from msgspec import Struct, structs

from .. import __version__
from ..core.hub import Hub
from ..mqtt.reasons import describe
from .doorway import Doorway

CENSUS_SHARE = 0.02  # of the broker's time, for going over all the sessions; in between, the last count stands
QUICK_S = 0.02  # a count that takes less is made whenever it is asked for
STALLED_S = 10.0  # a commit that takes longer makes the broker unhealthy


class Census(Struct):
    online: int
    subscriptions: int
    backlog: int
    by_protocol: dict[str, int]
    group_backlogs: dict[str, int]
    """Of those that the constraints name."""


class Status(Struct):
    version: str
    uptime_s: int
    problem: str | None
    accepted: int
    refused: int
    delivered: int
    dropped: int
    refusals: dict[str, int]
    drops: dict[str, int]
    received_bytes: int
    sent_bytes: int
    connections: int
    max_connections_seen: int
    refused_connections: dict[str, int]
    sessions: int
    online: int
    by_protocol: dict[str, int]
    subscriptions: int
    groups: int
    backlog: int
    group_backlogs: dict[str, int]
    retained: int
    declared_topics: int
    store_bytes: int
    store_is_full: bool


class Vitals:
    def __init__(self, hub: Hub, doorway: Doorway) -> None:
        self._hub = hub
        self._doorway = doorway
        self._started_at = time.monotonic()
        self._census = Census(0, 0, 0, {}, {})
        self._census_due_at = -math.inf

    @property
    def problem(self) -> str | None:
        """Why the broker cannot take messages."""
        if (since := self._hub.journal.committing_since) and time.monotonic() - since > STALLED_S:
            return f"the disk has not finished a write in {STALLED_S:g} s"
        return self._hub.disk.refusal if self._hub.disk.is_full else None

    def status(self) -> Status:
        hub, doorway, census, meter = self._hub, self._doorway, self._take_census(), self._hub.meter
        return Status(
            version=__version__,
            uptime_s=int(time.monotonic() - self._started_at),
            problem=self.problem,
            accepted=meter.accepted,
            refused=meter.refused,
            delivered=meter.delivered,
            dropped=meter.drops.total(),
            refusals={describe(code): count for code, count in meter.refusals.items()},
            drops=dict(meter.drops),
            received_bytes=doorway.received_bytes,
            sent_bytes=doorway.sent_bytes,
            connections=len(doorway.channels),
            max_connections_seen=doorway.most_channels,
            refused_connections=dict(doorway.refusals),
            sessions=len(hub.sessions),
            groups=len(hub.groups),
            retained=hub.retained.count,
            declared_topics=len(hub.catalogue.declared),
            store_bytes=hub.disk.used_bytes,
            store_is_full=hub.disk.is_full,
            **structs.asdict(census),
        )

    def _take_census(self) -> Census:
        if (began := time.monotonic()) < self._census_due_at:
            return self._census
        sessions, groups = self._hub.sessions, self._hub.groups
        protocols = Counter(outlet.protocol for session in sessions if (outlet := session.outbox.outlet))
        self._census = Census(
            protocols.total(),
            sum(not each.has_ended for session in sessions for each in session.options.values()),
            sum(session.queued for session in sessions) + sum(group.queued for group in groups),
            dict(protocols),
            {group.name: group.queued for group in groups if group.is_kept},
        )
        if (took_s := time.monotonic() - began) > QUICK_S:
            self._census_due_at = began + took_s / CENSUS_SHARE
        return self._census
