"""The messages that wait for a program. The client fills a mailbox, and a subscription empties it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from copy import copy

from ..errors import SecureBrokerError, Timeout
from ..logs import log, quoted
from ..message import MEMORY_OVERHEAD_BYTES
from ..mqtt.packets import Publish
from ..topics import matches, split_shared
from .message import Message

MAX_UNREAD_BYTES = 64 * 2**20  # beyond this, QoS 0 messages are dropped; the broker holds back the others


class Mailbox:
    def __init__(self, name: str, durable: bool, demand: asyncio.Event) -> None:
        self.name = name
        self.group, self._topics = split_shared(name)
        self.durable = durable
        """A message that is not acknowledged will come again."""
        self.tap: Callable[[Message], None] | None = None
        """Takes each message as it comes, in the program's place."""
        self.gaps = 0
        self.ended = False
        self._error: SecureBrokerError | None = None
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._lock = threading.Lock()  # for those two, as any thread may call `take_now`
        self._in_gap = False
        self._changed = asyncio.Event()
        self._demand = demand
        self._readers = 0

    @property
    def is_starved(self) -> bool:
        """The program is waiting for a message."""
        return self._readers > 0

    def matches(self, packet: Publish) -> bool:
        return matches(self._topics, packet.topic)

    def put(self, message: Message) -> None:
        if self.tap:
            self.tap(message)
            return
        if self._bytes >= MAX_UNREAD_BYTES and not message.qos:
            self.note_gap("the program is not reading them, so QoS 0 messages are being dropped")
            return
        message.after_gap |= self._in_gap
        self._in_gap = False
        with self._lock:
            self._messages.append(message)
            self._bytes += _cost(message)
        if self._readers:
            self._changed.set()

    def note_gap(self, cause: str) -> None:
        if not self._in_gap and not self.tap:
            self._in_gap = True
            self.gaps += 1
            if self.gaps & (self.gaps - 1) == 0:  # the 1st, 2nd, 4th and so on, or overload would flood the log
                log.warning("messages for %s may be missing (gap %d): %s", quoted(self.name), self.gaps, cause)

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Takes some messages out. A gap before one of them passes to the next that stays."""
        taken, kept, gap = [], deque[Message](), False
        with self._lock:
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

    def take_now(self) -> Message | None:
        """The next message, if that needs no wait."""
        return None if self.ended else self._pop()

    def _pop(self) -> Message | None:
        with self._lock:
            if not self._messages:
                return None
            message = self._messages.popleft()
            self._bytes -= _cost(message)
            return message

    async def take(self, timeout: float | None = None) -> Message | None:
        """None once it has ended."""
        self._demand.set()
        if message := self.take_now():
            return message
        self._readers += 1
        try:
            async with asyncio.timeout(timeout):
                while not self.ended and not (message := self._pop()):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise Timeout(f"no message came for {quoted(self.name)} within {timeout:g} s") from None
        finally:
            self._readers -= 1
        if message or not self._error:
            return message
        # After a failure, what has been received is still handed over, unless the session will bring it again.
        if self.durable or not (message := self._pop()):
            raise copy(self._error)
        return message


def _cost(message: Message) -> int:
    return len(message.payload) + len(message.topic) + MEMORY_OVERHEAD_BYTES
