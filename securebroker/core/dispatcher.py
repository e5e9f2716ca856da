"""The one path that every message takes: topic, constraints, limits, store, subscribers."""

from collections.abc import Callable, Iterator

from ..constraints import Constraints, Violation, first_violation
from ..logs import ThrottledLog, quoted
from ..message import Envelope
from ..mqtt.reasons import Reason
from .delivery import Burst
from .quotas import Quotas
from .retained import Retained
from .routes import Route, Routes, Verdict
from .streams import Streams

ACCEPTED = Verdict(Reason.SUCCESS)
UNHEARD = Verdict(Reason.NO_MATCHING_SUBSCRIBERS)
_RETAINED_FULL = Verdict(Reason.QUOTA_EXCEEDED, "there is no room for more retained messages; clear some")


class Dispatcher:
    def __init__(
        self,
        constraints: Constraints,
        streams: Streams,
        retained: Retained,
        quotas: Quotas,
        clock: Callable[[], float],
        last_id: int,
    ) -> None:
        self.last_id = last_id
        self.refusals = ThrottledLog("messages were refused")
        self._constraints = constraints
        self._streams = streams
        self._retained = retained
        self._clock = clock
        self._routes = Routes(constraints, streams, quotas.max_route_bytes)

    def publish(self, messages: list[Envelope], *, stop_when_full: bool = False) -> list[Verdict]:
        """Judges and passes on messages that one client sent in a row, at one QoS.

        QoS 0 messages go out at once. The others go out when the journal's open batch completes, which is
        also when the caller may give the client its verdicts. With `stop_when_full`, a message that finds no
        room gets the last verdict, so that the rest cannot overtake it.
        """
        verdicts = []
        cached, resolve = self._routes.cache.get, self._routes.resolve
        run: list[Envelope] = []
        run_route = None
        for message in messages:
            route = cached(message.topic) or resolve(message.topic)
            refusal = route.barred
            if route.rules and not refusal and (violation := first_violation(route.rules, message)):
                refusal = None if self._clears(message) else self._refusal(violation, message)
            if not refusal and (message.qos or message.retain):
                message.id = self.last_id = self.last_id + 1
                if message.retain and not self._retained.update(message):
                    refusal = _RETAINED_FULL
            if refusal:
                self.record_refusal("a message", message, refusal)
                verdicts.append(refusal)
                if stop_when_full and refusal.code == Reason.QUOTA_EXCEEDED:
                    break
                continue
            if route is not run_route and (run_route is None or route.streams != run_route.streams):
                self._dispatch(run, run_route)
                run, run_route = [], route
            run.append(message)
            verdicts.append(ACCEPTED if route.streams else UNHEARD)
        self._dispatch(run, run_route)
        return verdicts

    def _dispatch(self, run: list[Envelope], route: Route | None) -> None:
        if route is None:
            return
        if run[0].qos:
            self._streams.append(route.streams, run)
        else:
            burst = Burst(run, {})
            for subscriber, interest in route.audience:
                subscriber.offer(burst, interest)

    def _refusal(self, violation: Violation, message: Envelope) -> Verdict | None:
        if violation.rule.only_warns:
            self.refusals.warning("let through a message to %s: %s", quoted(message.topic), violation.reason)
            return None
        return Verdict(Reason.PAYLOAD_FORMAT_INVALID, violation.reason)

    def _clears(self, message: Envelope) -> bool:
        """An empty retained message is the only way to clear a topic, so rules cannot stand in its way."""
        return message.retain and not message.payload and self._retained.holds(message.topic)

    def foresee(self, will: Envelope) -> Verdict | None:
        """The refusal that `will` is bound to meet when it is published."""
        route = self._routes.resolve(will.topic)
        may_clear = will.retain and not will.payload
        if not route.barred and not may_clear and (violation := first_violation(route.rules, will)):
            return None if violation.rule.only_warns else Verdict(Reason.PAYLOAD_FORMAT_INVALID, violation.reason)
        return route.barred

    def record_refusal(self, what: str, message: Envelope, verdict: Verdict) -> None:
        who = quoted(message.client_id), quoted(message.sender)
        self.refusals.warning("refused %s to %s from %s (%s): %s", what, quoted(message.topic), *who, verdict.reason)

    def retained_for(self, topic_filter: str, last_id: int) -> Iterator[Envelope | None]:
        """What was retained by `last_id`, still is, and passes today's rules. Anything newer arrives live.

        None stands for some work that found nothing.
        """
        for message in self._retained.matching(topic_filter):
            if message is None or message.id > last_id or message.expired(self._clock()):
                yield None
            elif refusal := self.foresee(message):
                self.record_refusal("a retained message", message, refusal)
                yield None
            else:
                yield message
