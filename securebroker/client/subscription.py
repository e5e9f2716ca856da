"""A subscription as a stream of messages, and when each of them is acknowledged."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..errors import ConnectionFailed
from ..logs import log, quoted
from .arguments import check_timeout
from .mailbox import Mailbox
from .message import Message


class Source(NamedTuple):
    """What a subscription has of its client."""

    mailbox: Mailbox
    auto_ack: bool
    partitions: Mapping[str, frozenset[int]]
    publish: Callable[..., Any]
    has_origins: bool


class BaseSubscription:
    """What both kinds of subscription share."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._mailbox = source.mailbox
        self._current: Message | None = None
        self._in_hand: WeakKeyDictionary[object, list[Message]] = WeakKeyDictionary()

    @property
    def filter(self) -> str:
        """As the broker knows it, so for a group from `$share/` on."""
        return self._mailbox.name

    @property
    def group(self) -> str | None:
        return self._mailbox.group

    @property
    def partitions(self) -> frozenset[int]:
        """Those of a sticky group that this member has now. Empty while it is not connected."""
        return self._source.partitions.get(self.filter, frozenset())

    @property
    def gaps(self) -> int:
        """How often messages may have been missed. The next message after each gap has `after_gap` set."""
        return self._mailbox.gaps

    def _begin_loop(self, reader: object) -> list[Message]:
        """Returns where the loop of this thread or task is to note its message.

        A group's message that its last loop left unanswered is retried, or the rest of the key would overtake it.
        """
        self._finish(self._current)
        for message in self._in_hand.get(reader, ()):
            if message._label and message._answer and self._source.auto_ack:
                log.warning(
                    "a loop left a message to %s unanswered, so it has failed; see ack()", quoted(message.topic)
                )
                message.retry(reason="its loop was left")
        self._in_hand[reader] = []
        return self._in_hand[reader]

    def _adopt(self, message: Message | None) -> Message | None:
        if message:
            message._publish, message._has_origin = self._source.publish, self._source.has_origins
        return message

    def _finish(self, message: Message | None) -> None:
        if message and self._source.auto_ack:
            message.ack()

    def _hand_over(self, message: Message | None) -> Message:
        if message is None:
            raise ConnectionFailed(f"the subscription to {quoted(self.filter)} has been closed")
        self._leave_to_caller(message)
        return message

    def _leave_to_caller(self, message: Message) -> None:
        # With no session or group it can never come again, and would only take up a place in the broker's window.
        if not self._mailbox.durable and not message._label:
            self._finish(message)


class AsyncSubscription(BaseSubscription):
    """The messages that match a filter."""

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Acknowledges each message when this loop asks for the next. Ends when the client is closed."""
        in_hand = self._begin_loop(asyncio.current_task() or self)
        while message := await self._take(None):
            in_hand[:] = [message]
            try:
                yield message
            except GeneratorExit:
                self._leave_to_caller(message)
                raise
            self._finish(message)

    async def __anext__(self) -> Message:
        """One step of a loop: acknowledges the message of the step before, whoever took that."""
        self._finish(self._current)
        self._current = await self._take(None)
        if self._current is None:
            raise StopAsyncIteration
        return self._current

    async def get(self, timeout: float | None = None) -> Message:
        """Waits for one message, or raises Timeout. In a durable session or a group, call its `ack` when done."""
        check_timeout(timeout)
        return self._hand_over(await self._take(timeout))

    def _ready(self, limit: int) -> list[Message]:
        """Those that need no wait."""
        return [each for each in islice(iter(self._mailbox.take_now, None), limit) if self._adopt(each)]

    async def _take(self, timeout: float | None) -> Message | None:
        return self._adopt(await self._mailbox.take(timeout))
