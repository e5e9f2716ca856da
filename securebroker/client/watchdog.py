"""Finds out within seconds that a broker has frozen, for a client that has another to go to.

A short keep-alive would not do: the broker goes by that too, and would cut off a publisher that it is holding back.
Such a publisher is not read, so its pings go unanswered as if the broker had frozen. A second connection tells which.
"""

import asyncio
import secrets

from ..errors import Rejected, SecureBrokerError
from ..mqtt.packets import V5, Connect, Packet, PingReq
from .connection import Connection
from .faults import Interruption, Silence

PING_PATIENCE_S = 8  # a cluster answers nothing for up to 7 s as it changes its lead; after this the client moves on
PROBE_S = 3  # the last part of that, in which a second connection is tried
TICK_S = 1.0  # time is counted in ticks, so that a program which blocks its own loop does not blame the broker


async def watch(connection: Connection, connect: Connect) -> None:
    """Returns when it has aborted the connection."""
    while True:
        reads = connection.reads
        if await _hears(connection, reads, 1):
            continue
        connection.send(PingReq())
        if await _hears(connection, reads, PING_PATIENCE_S - PROBE_S):
            continue
        is_alive = await asyncio.gather(_hears(connection, reads, PROBE_S), _is_holding_back(connection, connect))
        if not any(is_alive):
            connection.abort(Silence(f"it did not answer a ping within {PING_PATIENCE_S} s"))
            return


async def _hears(connection: Connection, reads: int, ticks: int) -> bool:
    for _ in range(ticks):
        await asyncio.sleep(TICK_S)
        if connection.reads != reads:
            return True
    return False


async def _is_holding_back(connection: Connection, connect: Connect) -> bool:
    if not connection.has_published:
        return False
    hello = Connect(V5, f"sb{secrets.token_hex(10)}", username=connect.username, password=connect.password)
    probe = Connection(connection.endpoint, hello, _Bystander())
    try:
        await probe.open(PROBE_S * TICK_S)
    except (Interruption, SecureBrokerError) as fault:
        return isinstance(fault, Rejected)
    await probe.close()
    return True


class _Bystander:
    """The Handler of a connection that is only made to see whether it can be."""

    def connected(self, connection: Connection, session_present: bool) -> None: ...

    def received(self, packet: Packet) -> None: ...

    def drained(self) -> None: ...

    def disconnected(self) -> None: ...
