"""Warnings about constraints that load, but probably do not do what their writer meant."""

import re
from collections.abc import Iterator
from itertools import combinations, product

from ..config.blocks import Block
from ..config.lists import doubts_about_list
from ..logs import quoted
from ..topics import covers, intersection
from .policy import A_POLICY
from .rules import Constraints, Rule, RuleBlock, domain_of, passes
from .validators import A_RULE

MAX_COMPARED_RULES = 50  # the work grows with the square, so further rules of one topic are not looked at

# A filter with one of these is legal, but is more likely a slip that would guard nothing.
_ODD_HEADERS = {
    re.compile(r"^\$share/"): "no message is published to $share/; write the topics' own filter",
    re.compile(r"[*{}<>]|/:\w"): "that is no wildcard; the wildcards are + and #",
    re.compile(r"[/:]$"): "this matches only topics that end in that character",
    re.compile(r"[\s,;=\[\]\\]"): "all of this is one filter, with levels divided by /",
}
_POLICY_IN_A_VALUE = re.compile(rf"[\s,;]{A_POLICY}", re.IGNORECASE)
_LOST_IN_A_COMMENT = {
    re.compile(
        rf"^\s*#\s*\{{\s*(?:{A_RULE}|{A_POLICY})", re.IGNORECASE
    ): "this line is a comment; for every topic write [#]",
    re.compile(
        rf"^\s*[^\s#;][^#]*\s;\s*(?:{A_RULE}|{A_POLICY})", re.IGNORECASE
    ): "; starts a comment; write one rule a line",
    re.compile(
        r"^\s*(?:also|enum|except|required)\s*=[^#\"']*\s;\s*\S+\s*$", re.IGNORECASE
    ): "; starts a comment; divide items with commas",
}


def warnings_about(text: str, blocks: list[Block], constraints: Constraints) -> Iterator[str]:
    source = constraints.source
    for number, line in enumerate(text.split("\n"), 1):
        if "#" in line or ";" in line:
            slips = _LOST_IN_A_COMMENT.items()
            yield from (f"{source}:{number}: {advice}" for slip, advice in slips if slip.search(line))
    for written, block in zip(blocks, constraints.blocks, strict=True):
        yield from _about_the_writing(written)
        yield from (f"{written.filter.place}: {doubt}" for doubt in _about_the_block(block))
        for rule in block.rules:
            yield from (f"{source}:{rule.line}: {rule.text}: {doubt}" for doubt in rule.validator.doubts)
    for policy in (line for block in constraints.blocks for line in block.policies if line.name == "partitions"):
        if constraints.partitions_for(policy.filter) is None:
            yield f"{source}:{policy.line}: {policy.text} has no effect, as none of these topics has a key="
    yield from _contradictions(constraints)


def _about_the_writing(block: Block) -> Iterator[str]:
    header = block.filter
    advice = next((advice for slip, advice in _ODD_HEADERS.items() if slip.search(header.text)), None)
    if advice and not header.was_quoted:
        yield f"{header.place}: {quoted(header.text)}: {advice} (if it is right, put it in quotes)"
    for setting in block.settings:
        if not setting.value.was_quoted and _POLICY_IN_A_VALUE.search(setting.value.written):
            yield f"{setting.value.place}: a policy is part of this value; write one rule a line, or quote the value"
        elif (name := setting.name.text.lower()) in ("also", "enum", "except", "groups"):
            yield from (f"{setting.value.place}: {name}: {doubt}" for doubt in doubts_about_list(setting.value))


def _about_the_block(block: RuleBlock) -> Iterator[str]:
    name = quoted(block.filter)
    if not block.rules and not block.policies:
        yield f"the block {name} has no rules" + (
            "; also, except and mode work only within a block" * bool(block.modifiers)
        )
    for skipped in block.excepts:
        if covers(skipped, block.filter):
            yield f"except={skipped} leaves nothing of {name}, so its rules never apply"
        elif not intersection(skipped, block.filter):
            yield f"except={skipped} matches no topic of {name}; write the filter in full, from its first level"
        elif "*" in skipped:
            yield f"except={skipped}: * is no wildcard; the wildcards are + and #"
    if block.excepts and any(line.name == "groups" for line in block.policies):
        yield f"the groups of {name} get all of its topics, whatever 'except' says; give them a block of their own"
    if any(rule.also - {b""} and rule.name == "retain" for rule in block.rules):
        yield f"the payloads of 'also' may be retained in {name}; give retain=never a block of its own"


def _contradictions(constraints: Constraints) -> Iterator[str]:
    for topic_filter in constraints.by_filter:
        # A block that excepts a part of the filter, or lets some payloads by, leaves something that may pass.
        rules = [
            rule
            for block in constraints.blocks_for(topic_filter)
            if not any(intersection(skipped, topic_filter) for skipped in block.excepts if block.filter != topic_filter)
            for rule in block.rules
            if not rule.only_warns and not rule.also
        ][:MAX_COMPARED_RULES]
        yield from (f"{constraints.source}:{doubt}" for doubt in _vain_overrides(topic_filter, rules))
        if not any(rule.validator.choices for rule in rules) and not domain_of(rules).is_empty:
            continue
        pairs = combinations(rules, 2)
        if clash := next(((a, b) for a, b in pairs if topic_filter in (a.filter, b.filter) and _clash(a, b)), None):
            rule, other = clash if clash[0].filter == topic_filter else reversed(clash)
            yield (
                f"{constraints.source}:{rule.line}: {topic_filter} can never pass: {rule.text} contradicts "
                f"{other.text} on line {other.line}, so every message is refused"
            )


def _vain_overrides(topic_filter: str, rules: list[Rule]) -> Iterator[str]:
    """Elsewhere a narrower section often overrides a wider one. Here both hold."""
    wider = [rule for rule in rules if rule.filter != topic_filter and rule.name.startswith(("min", "max"))]
    for other, rule in product(wider, rules):
        own, theirs = rule.validator.domain, other.validator.domain
        if rule.filter == topic_filter and rule.name == other.name and theirs <= own and theirs != own:
            yield (
                f"{rule.line}: {rule.text} has no effect, as {other.text} on line {other.line} applies too; "
                f"add except={topic_filter} there"
            )


def _clash(a: Rule, b: Rule) -> bool:
    for listed, other in ((a, b), (b, a)):
        if listed.validator.choices is not None:
            return not any(passes([other], choice) for choice in listed.validator.choices)
    return (a.validator.domain & b.validator.domain).is_empty
