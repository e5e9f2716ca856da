"""What all the sessions of one broker share."""

from collections.abc import Callable
from dataclasses import dataclass

from .dispatcher import Dispatcher
from .journal import Journal
from .quotas import Allowance, Quotas
from .streams import Streams


@dataclass(frozen=True, slots=True)
class Services:
    journal: Journal
    streams: Streams
    dispatcher: Dispatcher
    quotas: Quotas
    subscriptions: Allowance
    clock: Callable[[], float]
    """Seconds since the Unix epoch, as expiry has to go on while the broker is down."""
