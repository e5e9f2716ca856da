"""Loaded rules: which apply to a topic, and whether a payload passes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..topics import TopicTree, covers
from .readers import Unreadable
from .validators import Validator


@dataclass(frozen=True, slots=True)
class Rule:
    file: str
    """The name alone, as publishers see it and the broker's folders are not their business."""
    line: int
    filter: str
    text: str
    validator: Validator

    def refusal(self, got: object) -> str:
        return f"{self.file}:{self.line} {self.filter}: {self.text}, got {got}"


class Constraints:
    def __init__(self, source: str, rules: Sequence[Rule] = ()) -> None:
        self.source = source
        self.warnings: list[str] = []
        self.by_filter: dict[str, list[Rule]] = {}
        for rule in rules:
            self.by_filter.setdefault(rule.filter, []).append(rule)
        self._tree: TopicTree[list[Rule]] = TopicTree()
        for topic_filter, group in self.by_filter.items():
            self._tree.put(topic_filter, group)

    def summary(self) -> str:
        if not self.by_filter:
            return "no rules: every message passes"
        return f"filters: {len(self.by_filter)}, rules: {sum(map(len, self.by_filter.values()))}"

    def rules_for(self, topic: str) -> tuple[Rule, ...]:
        """The rules of every matching block, in the order to run them.

        Lengths come first, so that an oversized payload is never parsed. The rest keep the file's order, but
        for rules that read a payload alike, which are brought together.
        """
        # A wildcard covers `$` topics too, or a publisher could step around [#].
        groups = self._tree.matching(topic, hide_dollar=False)
        by_reader: dict[object, list[Rule]] = {len: []}
        for rule in sorted((rule for group in groups for rule in group), key=lambda rule: rule.line):
            by_reader.setdefault(rule.validator.read, []).append(rule)
        return tuple(rule for group in by_reader.values() for rule in group)

    def rules_covering(self, topic_filter: str) -> list[Rule]:
        """The rules that apply to every topic of a filter."""
        return [rule for rule in self.rules_for(topic_filter) if covers(rule.filter, topic_filter)]


def first_violation(rules: Sequence[Rule], payload: bytes) -> str | None:
    """The reason to refuse `payload`, if there is one."""
    read = value = None
    for rule in rules:
        validator = rule.validator
        if validator.read is not read:
            read = validator.read
            try:
                value = read(payload)
            except Unreadable as what_came:
                return rule.refusal(what_came)
        if not validator.accepts(value):
            return rule.refusal(validator.describe(value))
    return None
