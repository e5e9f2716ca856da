"""Which member gets which task, and when. It does no I/O, and knows neither sessions nor the time.

The tasks of one key that are with a member, or lined up for it, form a chain. The one rule that keeps a key's
order is that a chain has a single member, and has to drain before the key moves to another.
"""

from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter

from msgspec import Struct, field

from .task import Task

_sequence_of = attrgetter("sequence")


class Hand:
    """What the dealer knows of a member."""

    def __init__(self) -> None:
        self.ready: deque[Task] = deque()
        """Lined up for it."""
        self.out: dict[int, Task] = {}
        """Delivered and unanswered, oldest first."""

    @property
    def load(self) -> int:
        return len(self.ready) + len(self.out)


class Chain(Struct, gc=False):
    hand: Hand | None
    active: int = 0
    """How many of its tasks are lined up for `hand`, or out with it."""
    is_halted: bool = False
    """One has come back, and those behind it must not go ahead."""
    waiting: list[Task] = field(default_factory=list)

    def admits(self, hand: Hand) -> bool:
        return hand is self.hand


class Dealer:
    def __init__(self) -> None:
        self.common: deque[Task] = deque()
        """Tasks with no key, for whoever has room."""
        self.dealt_to: dict[Hand, None] = {}
        """The hands that have been given something since the caller last emptied this."""
        self._chains: dict[int, Chain] = {}
        self._hands: list[Hand] = []
        self._owners: list[Hand] = []
        self._eligible: Callable[[Task], list[Hand]] | None = None

    def start_over(
        self,
        tasks: Iterable[Task],
        everyone: Iterable[Hand],
        hands: list[Hand],
        owners: list[Hand],
        eligible: Callable[[Task], list[Hand]] | None,
    ) -> None:
        """Deals `tasks`, which are in order, anew among `hands`. `everyone` includes those that take no more.

        `owners` has the hand of each partition. `eligible` names the hands that may have a task, unless all may.
        """
        self._hands, self._owners, self._eligible = hands, owners, eligible
        self._chains.clear()
        self.common.clear()
        newest: dict[int, int] = {}
        for hand in everyone:
            hand.ready.clear()
            for task in hand.out.values():
                if task.key is not None:
                    chain = self._chains.setdefault(task.key, Chain(hand))
                    chain.hand = hand if chain.hand is hand else None  # a new `key=` can find one key at two
                    chain.active += 1
                    newest[task.key] = max(task.sequence, newest.get(task.key, 0))
        undelivered = [task for task in tasks if not task.is_out]
        for task in undelivered:
            if task.key in newest and task.sequence < newest[task.key]:
                self._chains[task.key].is_halted = True
        self.deal(undelivered)

    def deal(self, tasks: Iterable[Task]) -> None:
        chains, owners, dealt_to, eligible = self._chains, self._owners, self.dealt_to, self._eligible
        for task in tasks if self._hands else ():
            if (key := task.key) is None:
                self._deal_loose(task)
                continue
            hand: Hand | None = owners[key % len(owners)]
            if eligible and hand not in (allowed := eligible(task)):
                hand = allowed[key % len(allowed)] if allowed else None
            if (chain := chains.get(key)) is None:
                chain = chains[key] = Chain(hand)
            if hand and chain.admits(hand) and not (chain.waiting or chain.is_halted or task.due):
                chain.active += 1
                hand.ready.append(task)
                dealt_to[hand] = None
            else:
                chain.waiting.append(task)

    def _deal_loose(self, task: Task) -> None:
        allowed = self._eligible(task) if self._eligible else self._hands
        if task.due or not allowed:
            return
        if len(allowed) == len(self._hands) and not task.goes_alone:
            self.common.append(task)
        else:
            hand = min(allowed, key=attrgetter("load"))
            hand.ready.append(task)
            self.dealt_to[hand] = None

    def draw(self, hand: Hand, count: int, size: int, common_count: int) -> list[Task]:
        """The next tasks for `hand`, within these bounds but for the last one's size."""
        drawn: list[Task] = []
        ready, chains = hand.ready, self._chains
        while ready and count > 0 and size > 0:
            task = ready.popleft()
            if task.key is not None and (chain := chains[task.key]).is_halted:
                chain.waiting.append(task)
                self.finish([task])
                continue
            if task.goes_alone and (drawn or hand.out):
                ready.appendleft(task)
                break
            drawn.append(task)
            count, size = 0 if task.goes_alone else count - 1, size - task.size
        for _ in range(0 if ready else min(count, common_count, len(self.common))):
            if size > 0:
                drawn.append(task := self.common.popleft())
                size -= task.size
        return drawn

    def finish(self, tasks: Iterable[Task]) -> None:
        """For tasks that were drawn, and that their hand no longer has."""
        chains = self._chains
        for task in tasks:
            if (key := task.key) is not None:
                chain = chains[key]
                chain.active -= 1
                if not chain.active:
                    del chains[key]
                    if chain.waiting:
                        self.deal(sorted(chain.waiting, key=_sequence_of))

    def take_back(self, task: Task) -> None:
        """For one that was drawn, and is to be delivered again."""
        if task.key is None:
            self.deal([task])
        else:
            chain = self._chains[task.key]
            chain.is_halted = True
            chain.waiting.append(task)
            self.finish([task])

    def release(self, task: Task) -> None:
        """For one whose time has come."""
        task.due = 0
        if task.key is None:
            self.deal([task])
        elif (chain := self._chains.get(task.key)) and not chain.active:
            del self._chains[task.key]
            self.deal(chain.waiting)
