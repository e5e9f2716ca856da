"""From the text of a constraints file to its rules, with warnings about those that look wrong."""

from collections.abc import Iterator
from pathlib import Path

from ..config.blocks import Block, Setting, parse_blocks
from ..config.text import read_text, tidy
from ..errors import ConfigError, did_you_mean
from ..logs import printable, quoted
from .rules import Constraints, Rule
from .validators import VALIDATORS, Context


def load_constraints(path: Path) -> Constraints:
    try:
        text = read_text(path, "the constraints file")
    except ConfigError as error:
        if path.exists():
            raise
        raise ConfigError(f"{error}; create it (an empty file allows every message)") from None
    return parse_constraints(text, str(path.absolute()), path.parent)


def parse_constraints(text: str, source: str, folder: Path) -> Constraints:
    """`source` names the text in messages, and schemas are looked for from `folder`."""
    blocks = parse_blocks(tidy(text, source), source)
    context = Context(folder)
    file = printable(Path(source).name)
    rules = [_rule(file, block, setting, context) for block in blocks for setting in block.settings]
    constraints = Constraints(source, rules)
    constraints.warnings += _odd_headers(blocks)
    constraints.warnings += [
        f"{source}:{rule.line}: {rule.text}: {rule.validator.doubt}" for rule in rules if rule.validator.doubt
    ]
    constraints.warnings += _contradictions(constraints)
    return constraints


def _rule(file: str, block: Block, setting: Setting, context: Context) -> Rule:
    name, value = setting.name.text.lower(), setting.value.text
    if name not in VALIDATORS:
        raise setting.name.error(f"unknown rule {quoted(setting.name.text)}; {did_you_mean(name, VALIDATORS)}")
    try:
        validator = VALIDATORS[name](value, context)
    except (ValueError, ConfigError) as error:
        raise setting.value.error(f"{name} for {block.filter.text}: {error}") from None
    return Rule(file, setting.name.line, block.filter.text, f"{name}={printable(value)}", validator)


def _odd_headers(blocks: list[Block]) -> Iterator[str]:
    """Legal filters that are more likely slips, and would then guard nothing."""
    for header in (block.filter for block in blocks):
        if header.text.startswith("$share/"):
            advice = "no message is published to $share/; write the topics' own filter"
        elif "*" in header.text:
            advice = "* is an ordinary character; the wildcards are + and #"
        elif header.text.endswith(("/", ":", "=")):
            advice = f"this matches only topics that end in {header.text[-1]}"
        elif "," in header.text:
            advice = "this is one filter with a comma in it; give each filter its own block"
        else:
            continue
        yield f"{header.place}: {header.text}: {advice}"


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
