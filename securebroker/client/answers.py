"""Deliveries that the broker is owed an answer to, and the answers that a client can give."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..mqtt import extensions
from ..mqtt.packets import Publish
from ..mqtt.properties import NO_PROPERTIES, Properties
from ..mqtt.reasons import Reason

_LABEL = re.compile(r"([0-9]{1,18}) ([0-9]{1,5})")


class Answer(NamedTuple):
    code: int = Reason.SUCCESS
    properties: Properties = NO_PROPERTIES

    @property
    def brings_it_back(self) -> bool:
        return self.code == Reason.IMPLEMENTATION_SPECIFIC_ERROR


DONE = Answer()
UNREAD = Answer(Reason.IMPLEMENTATION_SPECIFIC_ERROR, Properties(user=((extensions.UNREAD, "true"),)))


def retry(after_s: float, reason: str) -> Answer:
    user = ((extensions.RETRY_AFTER, f"{after_s:.3f}"),)
    return Answer(Reason.IMPLEMENTATION_SPECIFIC_ERROR, Properties(reason_string=reason, user=user))


def rejection(reason: str) -> Answer:
    return Answer(Reason.UNSPECIFIED_ERROR, Properties(reason_string=reason))


class Label(NamedTuple):
    """What securebroker adds to a group's message."""

    attempt: int
    follows: int
    """The packet identifier of the unanswered delivery of the same key before it, or 0."""


def label_of(packet: Publish) -> Label | None:
    user = packet.properties.user
    if user and packet.qos < 2 and user[-1][0] == extensions.DELIVERY and (found := _LABEL.fullmatch(user[-1][1])):
        return Label(int(found[1]), int(found[2]))
    return None


@dataclass(slots=True, eq=False)
class Delivery:
    packet: Publish
    label: Label | None
    answer: Answer = DONE
    holders: int = 0

    def is_repeated_by(self, packet: Publish) -> bool:
        """For a DUP with the same identifier. At QoS 1 a cluster's new lead may send one on the same connection."""
        own = self.packet
        if 2 in (own.qos, packet.qos):
            return own.qos == packet.qos
        is_same = (own.topic, own.payload) == (packet.topic, packet.payload)
        return is_same and own.properties.user == packet.properties.user and self.holders > 0
