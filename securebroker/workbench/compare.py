"""What one constraints file tightens or loosens against another.

It compares what the rules demand of each filter, not how they are written. A rule counts as kept where the other
file's rules can be seen to imply it, so in doubt there is a report.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, starmap
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from ..constraints import Constraints, Rule, RuleBlock
from ..constraints.readers import excerpt
from ..constraints.rules import domain_of, passes
from ..constraints.validator import Domain
from ..topics import covers, intersection

MAX_COMBINED_FILTERS = 100  # the work grows with the square, so further ones are only looked at one by one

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
    partial: list[Rule]
    """Rules for a part of the topics, under filters that the other file lacks."""

    @staticmethod
    def of(constraints: Constraints, region: str, topic_filter: str, unique: list[RuleBlock]) -> "_Side":
        rules = sorted(constraints.rules_for(region), key=lambda rule: rule.line)
        blocks = [block for block in unique if intersection(block.filter, region) and not covers(block.filter, region)]
        partial = [rule for block in blocks for rule in block.rules]
        return _Side([r for r in rules if not r.only_warns], [r for r in rules if r.filter == topic_filter], partial)

    def caveat(self, rule: Rule, wording: str) -> str:
        """Where it has a rule like one of the other side for a part of the topics."""
        places = [
            r.filter for r in self.partial if r.filter != rule.filter and not r.only_warns and _is_among(rule, [r])
        ]
        return f" ({wording} under {', '.join(dict.fromkeys(places))})" if places else ""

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
    gone, come = (_blocks_only_in(*files) for files in ((old, new), (new, old)))
    for topic_filter in old.by_filter | new.by_filter:
        said = set()
        # Where any block makes an exception within the filter, other rules apply than to the rest of it.
        blocks = old.blocks_for(topic_filter) + new.blocks_for(topic_filter)
        parts = list(filter(None, (intersection(skipped, topic_filter) for b in blocks for skipped in b.excepts)))
        overlaps = filter(None, starmap(intersection, combinations(parts[:MAX_COMBINED_FILTERS], 2)))
        for region in dict.fromkeys([topic_filter, *parts, *overlaps]):
            before, after = _Side.of(old, region, topic_filter, gone), _Side.of(new, region, topic_filter, come)
            policies = _policy_changes(old, new, region, topic_filter)
            for change in dict.fromkeys([*_rule_changes(before, after), *_also_changes(before, after), *policies]):
                if change not in said:
                    yield Change(region, *change)
                if region == topic_filter:
                    said.add(change)


def _blocks_only_in(this: Constraints, other: Constraints) -> list[RuleBlock]:
    return [block for block in this.blocks if block.filter not in other.by_filter][:MAX_COMBINED_FILTERS]


def _rule_changes(old: _Side, new: _Side) -> Iterator[tuple[Effect, str]]:
    added, removed = new.beyond(old), old.beyond(new)
    trials = [rule for rule in new.own if rule.only_warns]
    for rule in added:
        if (earlier := old.counterpart(rule, new)) is None:
            yield "tightens", f"{rule.text} now applies{old.caveat(rule, 'it already did')}"
        elif earlier in removed:
            removed.remove(earlier)
            yield "changes", _succession(earlier, rule)
        else:
            yield "tightens", _succession(earlier, rule)
    for rule in removed:
        if later := new.counterpart(rule, old):
            yield "loosens", _succession(rule, later)
        elif _is_among(rule, trials):
            yield "loosens", f"{rule.text} only warns"
        else:
            yield "loosens", f"{rule.text} no longer applies{new.caveat(rule, 'it still does')}"
    for rule in trials:
        if not _is_among(rule, [earlier for earlier in old.own if earlier.also == rule.also]):
            yield "warns", f"{rule.text} is on trial"
    for rule in old.own:
        if rule.only_warns and not _is_among(rule, new.own):
            yield "warns", f"{rule.text} is no longer on trial"


def _also_changes(old: _Side, new: _Side) -> Iterator[tuple[Effect, str]]:
    """The rules are compared as if nothing were let by, so the few payloads that are have to be tried."""
    yield from (("tightens", f"{excerpt(payload)} no longer passes") for payload in old.lets_by_unlike(new))
    yield from (("loosens", f"{excerpt(payload)} now passes") for payload in new.lets_by_unlike(old))


def _policy_changes(old: Constraints, new: Constraints, region: str, topic_filter: str) -> Iterator[tuple[Effect, str]]:
    before, after = old.policy_lines_for(region), new.policy_lines_for(region)
    for name in before | after:
        was, now = before.get(name), after.get(name)
        if topic_filter not in (was and was.filter, now and now.filter):
            continue
        if was and now and was.value != now.value:
            yield "changes", f"{was.text} becomes {now.text}"
        elif was and not now:
            yield "changes", f"{was.text} no longer applies"
        elif now and not was:
            yield "changes", f"{now.text} now applies"


def _succession(old: Rule, new: Rule) -> str:
    return f"{old.text} is not what it was" if old.text == new.text else f"{old.text} becomes {new.text}"


def _subject(rule: Rule) -> str:
    return rule.text if rule.name == "required" else rule.name


def _is_among(rule: Rule, others: Sequence[Rule]) -> bool:
    meanings = [each.validator.meaning or each.validator.domain for each in (rule, *others)]
    return meanings[0] in meanings[1:]


def _is_implied(rule: Rule, others: Sequence[Rule]) -> bool:
    validator = rule.validator
    if _is_among(rule, others) or (validator.domain.is_exact and domain_of(others) <= validator.domain):
        return True
    strict = [structs.replace(rule, also=frozenset())]
    validators = [other.validator for other in others]
    if validator.read and any(o.choices and all(passes(strict, choice) for choice in o.choices) for o in validators):
        return True
    if path := validator.requires:
        return any(other.requires[: len(path)] == path for other in validators)
    if field := validator.field:
        domains = [other.field[1] for other in validators if other.field and other.field[0] == field[0]]
        return bool(domains) and reduce(Domain.__and__, domains) <= field[1]
    return False
