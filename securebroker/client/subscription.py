"""A subscription as a stream of messages, and when each of them is acknowledged."""

from collections.abc import AsyncIterator

from ..errors import ConnectionFailed
from ..logs import quoted
from .arguments import check_timeout
from .mailbox import Mailbox
from .message import Message


class BaseSubscription:
    """What both kinds of subscription share."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._current: Message | None = None

    @property
    def filter(self) -> str:
        return self._mailbox.name

    @property
    def gaps(self) -> int:
        """How often messages may have been missed. The next message after each gap has `after_gap` set."""
        return self._mailbox.gaps

    def _finish_step(self) -> None:
        if self._current:
            self._current.ack()

    def _hand_over(self, message: Message | None) -> Message:
        if message is None:
            raise ConnectionFailed(f"the subscription to {quoted(self.filter)} has been closed")
        self._leave_to_caller(message)
        return message

    def _leave_to_caller(self, message: Message) -> None:
        # With no session it can never come again, and would only take up a place in the broker's window.
        if not self._mailbox.durable:
            message.ack()


class AsyncSubscription(BaseSubscription):
    """The messages that match a filter."""

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Acknowledges each message when this loop asks for the next. Ends when the client is closed."""
        self._finish_step()
        while message := await self._mailbox.take():
            try:
                yield message
            except GeneratorExit:
                self._leave_to_caller(message)
                raise
            message.ack()

    async def __anext__(self) -> Message:
        """One step of a loop: acknowledges the message of the step before, whoever took that."""
        self._finish_step()
        self._current = await self._mailbox.take()
        if self._current is None:
            raise StopAsyncIteration
        return self._current

    async def get(self, timeout: float | None = None) -> Message:
        """Waits for one message, or raises Timeout. In a durable session, call its `ack` when it is dealt with."""
        check_timeout(timeout)
        return self._hand_over(await self._mailbox.take(timeout))
