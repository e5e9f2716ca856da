"""A task's arguments as a text gives them, by the signature of its class."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ..config.blocks import Word
from ..config.units import parse_count, parse_flag
from ..errors import did_you_mean
from ..logs import quoted
from .task import Task

_PARSERS: dict[object, Callable[[str], object]] = {int: parse_count, float: float, bool: parse_flag, Path: Path}


def _parameters(kind: type[Task]) -> list[Parameter]:
    return list(inspect.signature(kind, eval_str=True).parameters.values())


def usage(name: str, kind: type[Task]) -> str:
    """Such as `buffer SIZE [block|drop_newest|drop_oldest]`."""
    words = [name]
    for parameter in _parameters(kind):
        is_choice = get_origin(parameter.annotation) is Literal
        word = "|".join(map(str, get_args(parameter.annotation))) if is_choice else parameter.name.upper()
        if parameter.kind is Parameter.KEYWORD_ONLY:
            word = f"{parameter.name}={word if is_choice else 'true' * (parameter.annotation is bool)}"
        is_many = parameter.kind is Parameter.VAR_POSITIONAL
        words.append(f"[{word}...]" if is_many else word if parameter.default is Parameter.empty else f"[{word}]")
    outputs = ["@NAME..."] if kind.outputs is None else [f"@{port}" for port in kind.outputs if port != "out"]
    return " ".join([*words, *outputs, *(f"{port}=@NAME" for port in kind.inputs[1:])])


def make_task(kind: type[Task], name: Word, words: list[Word], options: dict[str, Word]) -> Task:
    parameters, how = _parameters(kind), f"write {usage(name.text, kind)}"
    by_name = {each.name: each for each in parameters if each.kind is Parameter.KEYWORD_ONLY}
    in_order = [
        each for each in parameters if each.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    ]
    needed = [each for each in in_order if each.default is Parameter.empty]
    in_order += [each for each in parameters if each.kind is Parameter.VAR_POSITIONAL] * len(words)
    for option, word in options.items():
        if option not in by_name:
            advice = did_you_mean(option, [*by_name, "bad"])
            raise word.error(f"{name.text} has no option {quoted(option)}; {advice}; or quote the word")
    if len(words) > len(in_order):
        raise words[len(in_order)].error(f"{name.text} takes no more words; quote what has spaces, and {how}")
    if len(words) < len(needed):
        raise name.error(f"{name.text} needs {needed[len(words)].name.upper()}; {how} (a lone # goes in quotes)")
    for option in (key for key, each in by_name.items() if each.default is Parameter.empty and key not in options):
        raise name.error(f"{name.text} needs {option}=; {how}")
    values = [_convert(word, each) for word, each in zip(words, in_order, strict=False)]
    named = {option: _convert(word, by_name[option]) for option, word in options.items()}
    try:
        return kind(*values, **named)
    except ValueError as error:
        raise name.error(f"{name.text}: {error}") from None


def _convert(word: Word, parameter: Parameter) -> Any:
    kind = parameter.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(each for each in get_args(kind) if each is not NoneType)
    if get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        if word.text.lower() not in choices:
            raise word.error(f"unknown {parameter.name} {quoted(word.text)}; {did_you_mean(word.text, choices)}")
        return choices[word.text.lower()]
    try:
        return _PARSERS.get(kind, str)(word.text)
    except ValueError as error:
        raise word.error(f"{parameter.name}: {error}") from None


def check_choice(word: str, choices: object) -> None:
    """For a task that is made in Python. `choices` is a Literal."""
    if word not in get_args(choices):
        raise ValueError(f"unknown {quoted(str(word))}; {did_you_mean(str(word), get_args(choices))}")
