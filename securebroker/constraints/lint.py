"""Warnings about constraints that load, but probably do not do what their writer meant."""

import re
from collections.abc import Iterator

from ..config.blocks import Block
from ..logs import quoted
from .rules import Constraints
from .validators import VALIDATORS

# A filter with one of these is legal, but is more likely a slip that would guard nothing.
_ODD_HEADERS = {
    re.compile(r"^\$share/"): "no message is published to $share/; write the topics' own filter",
    re.compile(r"[*{}<>]"): "that is no wildcard; the wildcards are + and #",
    re.compile(r"[/:]$"): "this matches only topics that end in that character",
    re.compile(r"[\s,;=\[\]\\]"): "all of this is one filter, with levels divided by /",
}
_RULE = rf"(?:{'|'.join(VALIDATORS)})\s*="
_LOST_IN_A_COMMENT = {
    re.compile(rf"^\s*#\s*\{{\s*{_RULE}", re.IGNORECASE): "this line is a comment; for every topic write [#]",
    re.compile(rf"^\s*[^\s#;][^#]*\s;\s*{_RULE}", re.IGNORECASE): "; starts a comment; write one rule a line",
}


def warnings_about(text: str, blocks: list[Block], constraints: Constraints) -> Iterator[str]:
    source = constraints.source
    for number, line in enumerate(text.split("\n"), 1):
        yield from (f"{source}:{number}: {advice}" for slip, advice in _LOST_IN_A_COMMENT.items() if slip.search(line))
    for block in blocks:
        header = block.filter
        advice = next((advice for slip, advice in _ODD_HEADERS.items() if slip.search(header.text)), None)
        if advice and not header.was_quoted:
            yield f"{header.place}: {quoted(header.text)}: {advice} (if it is right, put it in quotes)"
        if not block.settings:
            yield f"{header.place}: the block {quoted(header.text)} has no rules"
    for rules in constraints.by_filter.values():
        yield from (f"{source}:{rule.line}: {rule.text}: {doubt}" for rule in rules for doubt in rule.validator.doubts)
    yield from _contradictions(constraints)


def _contradictions(constraints: Constraints) -> Iterator[str]:
    for topic_filter, own in constraints.by_filter.items():
        covering = constraints.rules_covering(topic_filter)
        clashes = ((a, b) for a in own for b in covering if not a.validator.domain.meets(b.validator.domain))
        if clash := next(clashes, None):
            rule, other = clash
            yield (
                f"{constraints.source}:{rule.line}: {topic_filter} can never pass: {rule.text} contradicts "
                f"{other.text} on line {other.line}, so every message is refused"
            )
