"""What has passed through the broker since it started."""

from collections import Counter
from dataclasses import dataclass, field

from ..mqtt.reasons import Reason


@dataclass(slots=True)
class Meter:
    accepted: int = 0
    delivered: int = 0
    """Each time that a message is sent to a subscriber."""
    refused: int = 0
    refusals: Counter[Reason] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)
