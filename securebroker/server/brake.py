"""Keeps connections that send mostly refused messages from taking the broker's time from the others."""

import math

FLOOD_SHARE = 2 / 3  # a read is a flood if more than this much of it was refused
TIME_SHARE = 0.1  # of the broker's time, for all such connections together; each waits for its turn to be read again
NOTICEABLE_S = 0.0002  # a read that was dealt with faster is no flood
MAX_PAUSE_S = 1.0  # less than the shortest keep-alive allows


class Brake:
    def __init__(self) -> None:
        self._free_at = -math.inf

    def pause_after(self, began: float, ended: float) -> float:
        """For how many seconds not to read a connection whose last read was wasted on refusals."""
        if ended - began < NOTICEABLE_S:
            return 0
        self._free_at = min(max(self._free_at, began) + (ended - began) / TIME_SHARE, ended + MAX_PAUSE_S)
        return self._free_at - ended
