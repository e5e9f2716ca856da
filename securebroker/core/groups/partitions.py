"""Spreads partitions evenly over members, moving as few as it can."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

M = TypeVar("M", bound=Hashable)


def spread(owners: Sequence[M | None], members: Sequence[M]) -> dict[M, list[int]]:
    """`owners` has each partition's owner so far. Returns each member's partitions, in order."""
    shares: dict[M, list[int]] = {member: [] for member in members}
    loose: list[int] = []
    for partition, owner in enumerate(owners):
        (loose if owner is None else shares.get(owner, loose)).append(partition)
    least, spare = divmod(len(owners), len(members) or 1)
    # The odd partitions stay with those that have the most already.
    ranked = sorted(shares.values(), key=len, reverse=True)
    for rank, share in enumerate(ranked):
        loose += share[least + (rank < spare) :]
        del share[least + (rank < spare) :]
    for rank, share in enumerate(ranked):
        share += [loose.pop() for _ in range(least + (rank < spare) - len(share))]
        share.sort()
    return shares
