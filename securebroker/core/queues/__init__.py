"""Queued messages. A filter has a stream for each lane, and a subscription only a cursor in each of them.

So a publish costs the same for one absent subscriber as for a thousand.
"""

from .backlog import Backlog, Owner, Run
from .expiry import Expiry
from .feeds import Feed, Feeds, Keeps, Subscriber, Subscription
from .stream import Stream
from .streams import Streams

__all__ = [
    "Backlog",
    "Expiry",
    "Feed",
    "Feeds",
    "Keeps",
    "Owner",
    "Run",
    "Stream",
    "Streams",
    "Subscriber",
    "Subscription",
]
