"""Everything in the core that could grow, with its bound and what happens there."""

from dataclasses import dataclass

from ..config.settings import Limits

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Quotas:
    max_queued: int = 1_000_000
    """Messages waiting for one subscription. The oldest are dropped, and counted."""
    max_queued_bytes: int = GIB
    """The same in bytes, applied at the next tick."""

    max_in_flight: int = 1024
    """Unacknowledged deliveries to one session, unless it asks for fewer. The rest stay queued."""
    max_in_flight_bytes: int = 4 * MIB
    """The same in bytes. One message may cross the line."""
    max_unread_bytes: int = 4 * MIB
    """Output that one connection has not taken. QoS 0 messages beyond it are dropped, and counted."""
    max_page_bytes: int = MIB
    """Backlog read ahead from disk for one session. The pages that it needs last are let go."""

    max_tail_bytes: int = 8 * MIB
    """Recent messages kept in memory for connected subscribers, over all streams. The rest go to disk, and at
    twice this, publishers wait for that."""
    max_batch_bytes: int = 2 * MIB
    """Input that awaits the next commit. A connection that adds more is not read until then."""

    max_sessions: int = 200_000
    """Connected or not. A CONNECT that needs another is refused."""
    max_subscriptions: int = 10_000
    """For one session. SUBACK refuses more."""
    max_retained_bytes: int = 256 * MIB
    """Memory for retained messages. A publish that needs more is refused."""
    max_route_bytes: int = 16 * MIB
    """Memory for resolved topics. The cache is emptied, and fills again."""

    max_dead_letters: int | None = Limits.max_dead_letters
    """Of each kind. The oldest are dropped, and counted."""
    max_dead_letter_bytes: int | None = Limits.max_dead_letter_bytes
    """The same in bytes."""
