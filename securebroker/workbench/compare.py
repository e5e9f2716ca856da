"""What one constraints file tightens or loosens against another.

It compares what the rules demand of each filter, not how they are written. A rule counts as kept where the other
file's rules can be seen to imply it, so what is not reported has not changed.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from ..constraints import Constraints, Rule
from ..constraints.readers import excerpt
from ..constraints.rules import domain_of, passes
from ..topics import intersection

Effect = Literal["tightens", "loosens", "changes", "warns"]


class Change(Struct, frozen=True):
    filter: str
    effect: Effect
    detail: str


class _Side(NamedTuple):
    """What one file demands of some topics."""

    enforced: list[Rule]
    own: list[Rule]
    """The rules of the blocks under comparison, whatever their mode."""

    @staticmethod
    def of(constraints: Constraints, region: str, topic_filter: str) -> "_Side":
        rules = sorted(constraints.rules_for(region), key=lambda rule: rule.line)
        return _Side([r for r in rules if not r.only_warns], [r for r in rules if r.filter == topic_filter])

    def beyond(self, other: "_Side") -> list[Rule]:
        """Those of its own rules that demand something which the other side does not."""
        return [rule for rule in self.own if not rule.only_warns and not _is_implied(rule, other.enforced)]

    def lets_by_unlike(self, other: "_Side") -> Iterator[bytes]:
        """The payloads of its `also` that pass here, and that the other side's own rules would stop."""
        for payload in sorted({payload for rule in self.enforced for payload in rule.also}):
            waived = [rule for rule in self.enforced if payload in rule.also]
            facing = [rule for rule in other.own if not rule.only_warns and payload not in rule.also]
            # A check or retain=never cannot be tried on a payload alone, so it counts as stopping it.
            untried = any(not rule.validator.read and _is_among(rule, waived) for rule in facing)
            if (untried or not passes(facing, payload)) and passes(self.enforced, payload):
                yield payload

    def counterpart(self, rule: Rule, other: "_Side") -> Rule | None:
        """Its rule of the same name as one of the other side, where that has taken its place."""
        return next(
            (
                own
                for own in self.own
                if _subject(own) == _subject(rule) and not own.only_warns and not _is_among(own, other.own)
            ),
            None,
        )


def compare(old: Constraints, new: Constraints) -> Iterator[Change]:
    for topic_filter in old.by_filter | new.by_filter:
        said = set()
        # Where any block makes an exception within the filter, other rules apply than to the rest of it.
        blocks = old.blocks_for(topic_filter) + new.blocks_for(topic_filter)
        parts = (intersection(skipped, topic_filter) for block in blocks for skipped in block.excepts)
        for region in dict.fromkeys([topic_filter, *filter(None, parts)]):
            before, after = _Side.of(old, region, topic_filter), _Side.of(new, region, topic_filter)
            for change in dict.fromkeys([*_rule_changes(before, after), *_also_changes(before, after)]):
                if change not in said:
                    yield Change(region, *change)
                if region == topic_filter:
                    said.add(change)


def _rule_changes(old: _Side, new: _Side) -> Iterator[tuple[Effect, str]]:
    added, removed = new.beyond(old), old.beyond(new)
    trials = [rule for rule in new.own if rule.only_warns]
    for rule in added:
        if (earlier := old.counterpart(rule, new)) is None:
            yield "tightens", f"{rule.text} now applies"
        elif earlier in removed:
            removed.remove(earlier)
            yield "changes", _succession(earlier, rule)
        else:
            yield "tightens", _succession(earlier, rule)
    for rule in removed:
        if later := new.counterpart(rule, old):
            yield "loosens", _succession(rule, later)
        else:
            yield "loosens", f"{rule.text} {'only warns' if _is_among(rule, trials) else 'no longer applies'}"
    for rule in trials:
        if not _is_among(rule, old.own):
            yield "warns", f"{rule.text} is on trial"
    for rule in old.own:
        if rule.only_warns and not _is_among(rule, new.own):
            yield "warns", f"{rule.text} is no longer on trial"


def _also_changes(old: _Side, new: _Side) -> Iterator[tuple[Effect, str]]:
    """The rules are compared as if nothing were let by, so the few payloads that are have to be tried."""
    yield from (("tightens", f"{excerpt(payload)} no longer passes") for payload in old.lets_by_unlike(new))
    yield from (("loosens", f"{excerpt(payload)} now passes") for payload in new.lets_by_unlike(old))


def _succession(old: Rule, new: Rule) -> str:
    return f"{old.text} differs in its file" if old.text == new.text else f"{old.text} becomes {new.text}"


def _subject(rule: Rule) -> str:
    return rule.text if rule.text.startswith("required=") else rule.text.partition("=")[0]


def _is_among(rule: Rule, others: Sequence[Rule]) -> bool:
    return any((rule.validator.meaning or rule.text) == (other.validator.meaning or other.text) for other in others)


def _is_implied(rule: Rule, others: Sequence[Rule]) -> bool:
    validator = rule.validator
    if _is_among(rule, others) or (validator.domain.is_exact and domain_of(others) <= validator.domain):
        return True
    strict = [structs.replace(rule, also=frozenset())]
    for other in (other.validator for other in others):
        if other.choices and validator.read and all(passes(strict, choice) for choice in other.choices):
            return True
        mine, theirs = validator.field, other.field
        if mine and theirs and mine[0] == theirs[0] and theirs[1] <= mine[1]:
            return True
    return False
