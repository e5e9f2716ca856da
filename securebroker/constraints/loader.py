"""From the text of a constraints file to its rules."""

import re
from pathlib import Path

from ..config.blocks import Block, Setting, parse_blocks
from ..config.text import read_text, tidy
from ..errors import did_you_mean
from ..logs import printable, quoted
from .lint import warnings_about
from .rules import Constraints, Rule
from .validators import VALIDATORS, Context


def load_constraints(path: Path) -> Constraints:
    text = read_text(path, "the constraints file", if_missing="create it (an empty file allows every message)")
    return parse_constraints(text, str(path.absolute()), path.parent)


def parse_constraints(text: str, source: str, folder: Path) -> Constraints:
    """`source` names the text in messages, and schemas are looked for from `folder`."""
    text = tidy(text, source)
    blocks = parse_blocks(text, source)
    context = Context(folder)
    file = printable(Path(source).name)
    rules = [_rule(file, block, setting, context) for block in blocks for setting in block.settings]
    constraints = Constraints(source, rules)
    constraints.warnings += warnings_about(text, blocks, constraints)
    return constraints


def _rule(file: str, block: Block, setting: Setting, context: Context) -> Rule:
    name, value = setting.name.text.lower(), setting.value.text
    if name not in VALIDATORS:
        raise setting.name.error(f"unknown rule {quoted(setting.name.text)}; {did_you_mean(name, VALIDATORS)}")
    try:
        validator = VALIDATORS[name](value, context)
    except ValueError as error:
        advice = "; write one rule a line" if re.search(r"\s\w+\s*=", value) else ""
        raise setting.value.error(f"{name} for {block.filter.text}: {error}{advice}") from None
    return Rule(file, setting.name.line, block.filter.text, f"{name}={printable(value)}", validator)
