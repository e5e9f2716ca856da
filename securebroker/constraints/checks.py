"""`check=module:function`: the operator's own validator."""

import importlib
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from reprlib import repr as short_repr
from traceback import extract_tb
from types import ModuleType

from ..config.text import read_text
from ..errors import ConfigError, did_you_mean
from ..logs import printable, quoted
from ..message import Envelope
from .readers import Unreadable
from .validator import Validator

TIME_LIMIT_S = 1.0  # every client waits for a check, so one that takes longer is interrupted and refuses its message

_TARGET = re.compile(r"((?!\d)\w+(?:\.\w+)*)\s*:\s*(\w+)")


class _TooSlow(BaseException):
    """Not an Exception, so that a check's own `except Exception` does not swallow it."""


class _Alarm:
    """Only a signal interrupts a sleep or a runaway `re`, and only a process's main thread gets one."""

    def __init__(self) -> None:
        self.is_installed = self.has_rung = self._is_set = False

    def ring(self, *_: object) -> None:
        if self._is_set:
            self.has_rung = True
            raise _TooSlow

    def set(self) -> None:
        if self.is_installed:
            self._is_set, self.has_rung = True, False
            signal.setitimer(signal.ITIMER_REAL, TIME_LIMIT_S, TIME_LIMIT_S / 10)  # again, for a bare `except`

    def clear(self) -> None:
        if self.is_installed:
            self._is_set = False
            signal.setitimer(signal.ITIMER_REAL, 0)


_alarm = _Alarm()
_folders_on_path: list[Path] = []


@contextmanager
def time_limit_on_checks() -> Iterator[None]:
    """For a program that owns SIGALRM and runs every check on its main thread. Windows has no such signal."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.signal(signal.SIGALRM, _alarm.ring)
    _alarm.is_installed = True
    try:
        yield
    finally:
        _alarm.is_installed = _alarm.has_rung = False
        signal.signal(signal.SIGALRM, previous)


class Checks:
    """The modules that one constraints file names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._modules: dict[str, tuple[ModuleType, str]] = {}

    def validator(self, target: str) -> Validator:
        if not (parts := _TARGET.fullmatch(target)) or parts[1].endswith(".py"):
            raise ValueError(f"{quoted(target)} is not module:function; for valid() in checks.py, write checks:valid")
        if parts[1] not in self._modules:
            self._modules[parts[1]] = self._load(parts[1])
        module, source = self._modules[parts[1]]
        function = _function(module, parts[2])
        return Validator(None, lambda message: _run(function, message), meaning=(parts.groups(), source))

    def _load(self, name: str) -> tuple[ModuleType, str]:
        """One beside the constraints file is run afresh, so that a reload sees its edits. Others are imported."""
        path = self._folder.joinpath(*name.split(".")).with_suffix(".py")
        if str(self._folder) not in sys.path:
            sys.path.append(str(self._folder))
            _folders_on_path.append(self._folder)
        importlib.invalidate_caches()
        try:
            source = read_text(path, "the module")
        except ConfigError:
            if os.path.exists(path):
                raise
            source = None
        try:
            return (_import(name), "") if source is None else (_execute(name, source, path), source)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                raise ValueError(f"there is no {path}, and no installed module {quoted(name)}") from None
            lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f"{path}:{lines[-1]}" if lines else quoted(name)
            raise ValueError(f"loading {where} raised {_describe(error)}") from None


def _import(name: str) -> ModuleType:
    module = importlib.import_module(name)
    beside_another_file = [str(folder.joinpath(*name.split(".")).with_suffix(".py")) for folder in _folders_on_path]
    if getattr(module, "__file__", None) in beside_another_file:  # a broker that has only this file would not find it
        raise ModuleNotFoundError(name=name)
    return module


def _execute(name: str, source: str, path: Path) -> ModuleType:
    # Under a name of its own, as a file called json.py must not replace Python's.
    module = sys.modules[f"<check {name}>"] = ModuleType(f"<check {name}>")
    module.__file__, module.__package__ = str(path), name.rpartition(".")[0]
    exec(compile(source, path, "exec"), vars(module))
    return module


def _function(module: ModuleType, name: str) -> Callable[[str, bytes], object]:
    functions: dict[str, Callable[[str, bytes], object]]
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        public = [key for key in functions if not key.startswith("_")]
        raise ValueError(f"the module has no function {quoted(name)}; {did_you_mean(name, public or [f'def {name}'])}")
    try:
        inspect.signature(functions[name]).bind("topic", b"payload")
        fits = not inspect.iscoroutinefunction(functions[name])
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"write it as a plain 'def {name}(topic, payload)' that returns True for a good message")
    return functions[name]


def _run(function: Callable[[str, bytes], object], message: Envelope) -> bool:
    try:
        try:
            _alarm.set()
            objection = _objection(function(message.topic, message.payload))
        finally:
            _alarm.clear()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        objection = _describe(error)
    if _alarm.has_rung:
        objection = f"no answer from the check within {TIME_LIMIT_S:g} s"
    if objection:
        raise Unreadable(objection)
    return True


def _objection(result: object) -> str | None:
    """None and a text could each mean either verdict, and a guess would let bad messages through unnoticed."""
    advice = "" if result is False else ", which must return True to accept"
    return None if result is True else f"{printable(short_repr(result))} from the check{advice}"


def _describe(error: BaseException) -> str:
    try:
        return printable(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:  # its __str__ is the operator's code too
        return type(error).__name__
