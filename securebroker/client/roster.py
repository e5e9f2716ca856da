"""The brokers that a client may use, and when it tries which."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Sequence

from ..errors import ConnectionFailed, Rejected, SecureBrokerError
from ..logs import log
from .connection import Connection
from .endpoint import Endpoint
from .faults import Fault, Interruption, Silence

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
RECONNECT_TIMEOUT_S = 30.0  # for one attempt; there is no limit on attempts

# With several brokers, waiting on one keeps the client from the others.
MAX_ROUND_BACKOFF_S = 2.0
QUICK_TIMEOUT_S = 3.0  # for one attempt, after which the next broker is tried
SLOW_TIMEOUT_S = 10.0  # the same once no broker has been quick enough for QUICK_ROUNDS, as on a slow network
QUICK_ROUNDS = 2

Dial = Callable[[Endpoint, float | None], Awaitable[Connection]]
"""Takes a timeout, and raises a Fault."""


class Roster:
    def __init__(self, endpoints: Sequence[Endpoint], dial: Dial) -> None:
        self.current = endpoints[0]
        """The one that was connected to last."""
        self.has_several = len(endpoints) > 1
        self._endpoints = endpoints
        self._dial = dial
        self._backoff_s = FIRST_BACKOFF_S
        self._refusals: dict[Endpoint, str] = {}
        """What has been logged of each."""

    async def connect(self, timeout: float | None) -> Connection:
        """Does not persist: a first connection that fails is most likely a mistake, and should say so at once."""
        clock, faults = asyncio.get_running_loop().time, dict[Endpoint, Fault]()
        began, each_s = clock(), timeout
        if self.has_several and (timeout is None or timeout > QUICK_TIMEOUT_S):
            each_s = QUICK_TIMEOUT_S
        connection = await self._go_round(self._endpoints, each_s, faults)
        silent = [endpoint for endpoint, fault in faults.items() if isinstance(fault, Silence)]
        left_s = math.inf if timeout is None else timeout - (clock() - began)
        if not connection and self.has_several and silent and left_s > 0:
            # They may have been changing their lead, or be behind a slow network.
            each_s = min(max(left_s / len(silent), QUICK_TIMEOUT_S), SLOW_TIMEOUT_S)
            connection = await self._go_round(silent, each_s, faults)
        if not connection:
            raise _summary(faults)
        return connection

    async def reconnect(self, *, was_steady: bool) -> Connection:
        """Goes on until one accepts, or all refuse for a lasting reason. The one that was lost comes last."""
        if was_steady:
            self._backoff_s = FIRST_BACKOFF_S
        after = self._endpoints.index(self.current) + 1
        order, silent_rounds = [*self._endpoints[after:], *self._endpoints[:after]], 0
        while True:
            await self._back_off()
            faults: dict[Endpoint, Fault] = {}
            each_s = QUICK_TIMEOUT_S if silent_rounds < QUICK_ROUNDS else SLOW_TIMEOUT_S
            if connection := await self._go_round(order, each_s if self.has_several else RECONNECT_TIMEOUT_S, faults):
                log.info("connected to %s again", self.current)
                return connection
            if not any(isinstance(fault, Interruption) for fault in faults.values()):
                raise _summary(faults)
            self._warn_of_refusals(faults)
            silent_rounds = silent_rounds + 1 if all(isinstance(f, Silence) for f in faults.values()) else 0

    async def _back_off(self) -> None:
        await asyncio.sleep(random.uniform(self._backoff_s / 2, self._backoff_s))  # or a fleet would return at once
        self._backoff_s = min(2 * self._backoff_s, MAX_ROUND_BACKOFF_S if self.has_several else MAX_BACKOFF_S)

    async def _go_round(
        self, endpoints: Sequence[Endpoint], timeout: float | None, faults: dict[Endpoint, Fault]
    ) -> Connection | None:
        """Notes in `faults` why each one failed."""
        for endpoint in endpoints:
            try:
                connection = await self._dial(endpoint, timeout)
            except (Interruption, SecureBrokerError) as fault:
                log.debug("%s", _explain(endpoint, fault))
                faults[endpoint] = fault
            else:
                self.current = endpoint
                self._refusals.pop(endpoint, None)
                self._warn_of_refusals(faults)
                return connection
        return None

    def _warn_of_refusals(self, faults: dict[Endpoint, Fault]) -> None:
        for endpoint, fault in faults.items():
            if not isinstance(fault, Interruption) and self._refusals.get(endpoint) != str(fault):
                self._refusals[endpoint] = str(fault)
                log.warning("going on with the other brokers: %s", _explain(endpoint, fault))


def _explain(endpoint: Endpoint, fault: Fault) -> str:
    return str(fault) if str(endpoint) in str(fault) else f"cannot connect to {endpoint}: {fault}"


def _summary(faults: dict[Endpoint, Fault]) -> SecureBrokerError:
    first, *others = faults.values()
    causes = [_explain(endpoint, fault) for endpoint, fault in faults.items()]
    if not others:
        return first if isinstance(first, SecureBrokerError) else ConnectionFailed(causes[0])
    text = f"all {len(causes)} brokers failed: " + " ".join(f"({n}) {cause}" for n, cause in enumerate(causes, 1))
    if isinstance(first, Rejected) and all(isinstance(fault, Rejected) for fault in others):
        return Rejected(text, first.code)
    return ConnectionFailed(text)
