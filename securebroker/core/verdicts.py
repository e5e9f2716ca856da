"""What the core answers to a publish or a subscription."""

from collections.abc import Hashable

from msgspec import Struct

from ..logs import quoted
from ..mqtt.reasons import Reason
from ..topics import topic_problem


class Verdict(Struct, frozen=True):
    code: Reason
    reason: str = ""
    awaits: Hashable = None
    """Set if the answer is not no, but not yet: the queue or the rate that the message has to wait for."""


ACCEPTED = Verdict(Reason.SUCCESS)
UNHEARD = Verdict(Reason.NO_MATCHING_SUBSCRIBERS)
FOR_THE_BROKER = Verdict(Reason.NOT_AUTHORIZED, "$CONTROL/ is reserved for the requests of administrators")


def not_granted(identity: str, verb: str, topic: str) -> Verdict:
    return Verdict(Reason.NOT_AUTHORIZED, f"the access rules do not let {quoted(identity)} {verb} to {quoted(topic)}")


def barred(topic: str) -> Verdict | None:
    if problem := topic_problem(topic):
        return Verdict(Reason.TOPIC_NAME_INVALID, f"{quoted(topic)} is not a topic: {problem}")
    root = topic.partition("/")[0]
    if root == "$share":
        return Verdict(Reason.TOPIC_NAME_INVALID, "$share/ is for subscribing; publish to the topic itself")
    if root == "$SYS":
        return Verdict(Reason.NOT_AUTHORIZED, "$SYS/ is reserved for the broker")
    return FOR_THE_BROKER if root == "$CONTROL" else None
