"""What all the sessions and groups of one broker share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .dead_letters import DeadLetters
from .dispatcher import Dispatcher
from .journal import Journal
from .queues import Feeds, Streams
from .quotas import Allowance, Quotas
from .receipts import Receipts
from .reports import Reports
from .waiting import WaitingRoom


@dataclass(frozen=True, slots=True)
class Services:
    journal: Journal
    streams: Streams
    feeds: Feeds
    dispatcher: Dispatcher
    waiting: WaitingRoom
    dead_letters: DeadLetters
    receipts: Receipts
    reports: Reports
    quotas: Quotas
    subscriptions: Allowance
    content_filters: Allowance
    ids: Iterator[int]
    """For sessions and groups."""
    clock: Callable[[], float]
    """Seconds since the Unix epoch, as expiry has to go on while the broker is down."""
