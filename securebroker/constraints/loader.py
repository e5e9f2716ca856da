"""From the text of a constraints file to its rules."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..config.blocks import Block, Setting, Word, parse_blocks
from ..config.lists import QUOTED, read_list
from ..config.text import read_text, tidy
from ..errors import did_you_mean
from ..logs import printable, quoted
from ..topics import filter_problem
from . import fields
from .lint import warnings_about
from .policy import A_POLICY, POLICIES, PolicyLine
from .rules import Constraints, Rule, RuleBlock
from .validator import Validator
from .validators import A_RULE, MODIFIERS, RULE_NAMES, VALIDATORS, Context

_FIELD = re.compile(r"field(?:\.|(?=\[))(.*)", re.IGNORECASE)
_SECOND_RULE = re.compile(rf"[\s,;]{A_RULE}", re.IGNORECASE)
_SECOND_OF_EITHER = re.compile(rf"[\s,;](?:{A_RULE}|{A_POLICY})", re.IGNORECASE)
_NAMES = (*RULE_NAMES, *POLICIES)
_MODES = ("enforce", "warn")


def load_constraints(path: Path) -> Constraints:
    text = read_text(path, "the constraints file", if_missing="create it (an empty file allows every message)")
    return parse_constraints(text, str(path.absolute()), path.parent)


def parse_constraints(text: str, source: str, folder: Path) -> Constraints:
    """`source` names the text in messages, and schemas and checks are looked for from `folder`."""
    text = tidy(text, source)
    blocks = parse_blocks(text, source)
    loader = _Loader(printable(Path(source).name), Context(folder))
    constraints = Constraints(source, [loader.block(block) for block in blocks])
    constraints.warnings += warnings_about(text, blocks, constraints)
    return constraints


class _Loader:
    def __init__(self, file: str, context: Context) -> None:
        self._file = file
        self._context = context
        self._built: dict[tuple[str, str, bool], list[tuple[str, Validator]]] = {}
        """Large files say the same of many topics, and schemas and patterns are costly to build."""
        self._policy_lines: dict[tuple[str, str], int] = {}

    def block(self, block: Block) -> RuleBlock:
        topic_filter = block.filter.text
        validators, modifiers, policies = [], [], []
        given: dict[str, list[str]] = {name: [] for name in MODIFIERS}
        for setting in block.settings:
            name, value, line = _name(setting), setting.value, setting.name.line
            try:
                _check_is_one_rule(value, _SECOND_OF_EITHER if name in POLICIES else _SECOND_RULE)
                if name in POLICIES:
                    policies.append(self._policy(topic_filter, name, setting))
                elif name in MODIFIERS:
                    given[name] += _modifier(name, value, given[name])
                    modifiers.append((line, f"{name}={printable(value.written)}"))
                else:
                    validators += [(line, name, *built) for built in self._validators(name, value)]
            except ValueError as error:
                raise value.error(f"{printable(name)} for {topic_filter}: {error}") from None
        also, only_warns = frozenset(item.encode() for item in given["also"]), "warn" in given["mode"]
        rules = [
            Rule(self._file, line, topic_filter, name, text, built, also, only_warns)
            for line, name, text, built in validators
        ]
        return RuleBlock(topic_filter, block.filter.line, rules, given["except"], modifiers, policies)

    def _policy(self, topic_filter: str, name: str, setting: Setting) -> PolicyLine:
        line, value = setting.name.line, setting.value
        if earlier := self._policy_lines.get((topic_filter, name)):
            advice = "name all the groups on one line, with commas" if name == "groups" else "keep one of the two"
            raise ValueError(f"line {earlier} has set it already; {advice}")
        self._policy_lines[topic_filter, name] = line
        return PolicyLine(topic_filter, line, name, f"{name}={printable(value.text)}", POLICIES[name](value))

    def _validators(self, name: str, value: Word) -> list[tuple[str, Validator]]:
        key = name, value.written, value.meets_comment
        if key not in self._built:
            self._built[key] = [(printable(text), validator) for text, validator in self._build(name, value)]
        return self._built[key]

    def _build(self, name: str, value: Word) -> Iterator[tuple[str, Validator]]:
        if name == "required":  # a rule for each path, so that a refusal or a comparison names only that one
            yield from ((f"{name}={path}", fields.required(path)) for path in read_list(value))
        elif field := _FIELD.fullmatch(name):
            yield f"{name}={value.text}", fields.field(field[1], value.text)
        else:
            yield f"{name}={value.written if name == 'enum' else value.text}", VALIDATORS[name](value, self._context)


def _name(setting: Setting) -> str:
    """In lower case, but for a field's path."""
    written = setting.name.text
    if (name := written.lower()) in _NAMES:
        return name
    if _FIELD.fullmatch(written):
        return "field" + written[len("field") :]
    word, dot, path = written.partition(".")
    advice = did_you_mean(word, [*_NAMES, "field"]).replace("field", f"field.{printable(path) if dot else 'PATH'}")
    raise setting.name.error(f"unknown rule {quoted(written)}; {advice}")


def _check_is_one_rule(value: Word, start_of_another: re.Pattern[str]) -> None:
    """A list or a pattern would take a second rule on its line for a part of itself."""
    if "=" in value.text and (second := start_of_another.search(re.sub(QUOTED, "_", value.written))):
        raise ValueError(f"{quoted(second[0][1:])} is part of this value; write one rule a line, or quote the value")


def _modifier(name: str, value: Word, earlier: list[str]) -> list[str]:
    if name == "mode":
        if (mode := value.text.lower()) not in _MODES:
            raise ValueError(f"unknown mode {quoted(value.text)}; {did_you_mean(mode, _MODES)}")
        if earlier and mode not in earlier:
            raise ValueError("this block already has another mode; keep one, or make two blocks")
        return [mode]
    items = read_list(value)
    if name == "except":
        items = [item[1:-1].strip() if item.startswith("[") and item.endswith("]") else item for item in items]
        for item in items:
            if problem := filter_problem(item):
                raise ValueError(f"{quoted(item)} is not a topic filter: {problem}; commas divide several")
    return items
