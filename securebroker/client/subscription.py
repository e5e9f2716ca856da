"""A subscription as a stream of messages."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from ..errors import ConnectionFailed, SecureBrokerError, Timeout
from ..logs import log, quoted
from ..message import MEMORY_OVERHEAD_BYTES
from .message import Message

MAX_UNREAD_BYTES = 64 * 2**20  # beyond this, QoS 0 messages are dropped; the broker holds back the others


class Mailbox:
    """The messages that wait for a program. The client fills it, and a subscription empties it."""

    def __init__(self, name: str, durable: bool) -> None:
        self.name = name
        self.durable = durable
        self.gaps = 0
        self.ended = False
        self._error: SecureBrokerError | None = None
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._in_gap = False
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    def put(self, message: Message) -> None:
        if self._bytes >= MAX_UNREAD_BYTES and not message.qos:
            self.note_gap("the program is not reading them, so QoS 0 messages are being dropped")
            return
        message.after_gap |= self._in_gap
        self._in_gap = False
        self._messages.append(message)
        self._bytes += _cost(message)
        self._changed.set()

    def note_gap(self, cause: str) -> None:
        if not self._in_gap:
            self._in_gap = True
            self.gaps += 1
            if self.gaps & (self.gaps - 1) == 0:  # the 1st, 2nd, 4th and so on, or overload would flood the log
                log.warning("messages for %s may be missing (gap %d): %s", quoted(self.name), self.gaps, cause)

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Takes some messages out. A gap before one of them passes to the next that stays."""
        taken, kept, gap = [], deque[Message](), False
        for message in self._messages:
            gap |= message.after_gap
            if wanted(message):
                taken.append(message)
                self._bytes -= _cost(message)
            else:
                message.after_gap, gap = gap, False
                kept.append(message)
        self._messages = kept
        self._in_gap |= gap
        return taken

    def end(self, error: SecureBrokerError | None = None) -> None:
        """With `error`, readers get that. Without, their loops finish."""
        if not self.ended:
            self.ended, self._error = True, error
            self._changed.set()

    async def take(self, timeout: float | None = None) -> Message | None:
        """None once it has ended."""
        if not self._messages and not self.ended:
            try:
                async with asyncio.timeout(timeout):
                    while not self._messages and not self.ended:
                        self._changed.clear()
                        await self._changed.wait()
            except TimeoutError:
                raise Timeout(f"no message came for {quoted(self.name)} within {timeout:g} s") from None
        if self._error:
            raise self._error
        if self.ended:
            return None
        message = self._messages.popleft()
        self._bytes -= _cost(message)
        return message


def _cost(message: Message) -> int:
    return len(message.payload) + len(message.topic) + MEMORY_OVERHEAD_BYTES


class BaseSubscription:
    """When a message is acknowledged, for both kinds of subscription."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._last_got: Message | None = None

    @property
    def filter(self) -> str:
        return self._mailbox.name

    @property
    def gaps(self) -> int:
        """How often messages may have been missed. The next message after each gap has `after_gap` set."""
        return self._mailbox.gaps

    def _before_get(self) -> None:
        if self._last_got:
            self._last_got.ack()

    def _after_get(self, message: Message | None) -> Message:
        if message is None:
            raise ConnectionFailed(f"the subscription to {quoted(self.filter)} has been closed")
        self._last_got = message
        return message

    def _left_early(self, message: Message) -> None:
        # With no session it can never come again, and would only take up a place in the broker's window.
        if not self._mailbox.durable:
            message.ack()


class AsyncSubscription(BaseSubscription):
    """The messages that match a filter, for `async for` or `get`."""

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Acknowledges each message when the loop asks for the next. Ends when the client is closed."""
        while message := await self._mailbox.take():
            try:
                yield message
            except GeneratorExit:
                self._left_early(message)
                raise
            message.ack()

    async def get(self, timeout: float | None = None) -> Message:
        """Acknowledges the message that `get` last returned, and waits for the next. Raises Timeout."""
        self._before_get()
        return self._after_get(await self._mailbox.take(timeout))
