"""The configuration line: `file NAME`, or `CLASSNAME ARGS` with a lone `+` before each further listener."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..errors import ConfigError, did_you_mean
from ..logs import quoted
from .settings import Limits, ListenerSettings, Settings, TlsFiles
from .text import read_text
from .units import parse_count, parse_duration, parse_size

DEFAULT_FILE = "broker.ini"
LISTENER_CLASSES = ("TCPListener", "SSLListener")


def _port(text: str) -> int:
    if (port := parse_count(text)) > 65535:
        raise ValueError(f"{port} is not a port; write 1 to 65535, or 0 for any free one")
    return port


def _host(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _folder(text: str) -> Path:
    if "://" in text:  # not echoed, as a URL may hold a password
        raise ValueError("this is a URL; write the path of a folder")
    return Path(text)


def _admin(text: str) -> str:
    if text == "anonymous":
        raise ValueError("an administrator needs a certificate, unless the only listener is a loopback TCPListener")
    return text


def _limit(parse: Callable[[str], int]) -> Callable[[str], int | None]:
    def parse_limit(text: str) -> int | None:
        if text.lower() == "unlimited":
            return None
        if (value := parse(text)) == 0:
            raise ValueError("a limit of 0 allows nothing; for no limit, write unlimited")
        return value

    return parse_limit


class Switch(NamedTuple):
    names: tuple[str, ...]
    scope: Literal["listener", "tls", "broker", "limits"]
    field: str
    parse: Callable[[str], object]
    help: str
    repeats: bool = False


SWITCHES = (
    Switch(("-p", "--port"), "listener", "port", _port, "Port; 0 takes a free one (5434)"),
    Switch(("--host",), "listener", "host", _host, "Address to bind (TCP: loopback, SSL: all)"),
    Switch(("-k", "--keystore"), "tls", "keystore", Path, "Broker's certificate (certs/broker.pem)"),
    Switch(("--key",), "tls", "key", Path, "Its key (inside it, or the .key beside it)"),
    Switch(("-t", "--truststore"), "tls", "truststore", Path, "CAs that sign clients (certs/ca.pem)"),
    Switch(("--constraints",), "broker", "constraints", Path, "Rules for messages (constraints.ini)"),
    Switch(("--admin",), "broker", "admins", _admin, "Who may administer; repeatable (admin)", repeats=True),
    Switch(("--data",), "broker", "data", _folder, "Folder of the store (data)"),
    Switch(("--max-message",), "limits", "max_message_bytes", _limit(parse_size), "Largest packet (4MiB)"),
    Switch(("--max-connections",), "limits", "max_connections", _limit(parse_count), "Open at once (20000)"),
    Switch(
        ("--max-session-expiry",),
        "limits",
        "max_session_expiry_s",
        _limit(parse_duration),
        "Longest that a client may stay away (30d)",
    ),
    Switch(
        ("--max-keepalive",),
        "limits",
        "max_keepalive_s",
        _limit(parse_duration),
        "Longest keep-alive (unlimited)",
    ),
    Switch(
        ("--max-dead-letters",), "limits", "max_dead_letters", _limit(parse_count), "Refused messages kept (100000)"
    ),
    Switch(("--max-dead-letter-bytes",), "limits", "max_dead_letter_bytes", _limit(parse_size), "Their size (64MiB)"),
)
_BY_NAME = {name: switch for switch in SWITCHES for name in switch.names}

_WORD = re.compile(r"""(?P<head>-[\w-]+=)?(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)')(?!\S)|(?P<bare>\S+)""")


def split_words(line: str) -> list[str]:
    """Splits at white space, up to a comment. Quotes hold a value together; a backslash is not special."""
    words = []
    for match in _WORD.finditer(line):
        bare = match["bare"]
        if bare is None:
            words.append((match["head"] or "") + (match["double"] or match["single"] or ""))
        elif bare.startswith(("#", ";")):
            break
        elif re.match(r"""(-[\w-]+=)?["'\u201c\u2018]""", bare):
            raise ConfigError(f'the quote in {quoted(bare)} is not closed; use a pair of plain quotes, "like this"')
        else:
            words.append(bare)
    return words


def load_settings(words: Sequence[str]) -> Settings:
    """Follows `file` lines until one names a listener. No words at all mean `file broker.ini`."""
    words = list(words) or ["file", DEFAULT_FILE]
    base = Path.cwd()
    files: list[Path] = []
    warnings: list[str] = []
    place = ""
    while words[0].lower() == "file":
        if len(words) != 2:
            raise ConfigError(f"{place}write 'file NAME' and nothing more; quote a name that has spaces")
        path = base / words[1]
        if any(os.path.realpath(path) == os.path.realpath(seen) for seen in files):
            raise ConfigError(f"{place}this leads back to {path}; end the chain with a listener's line")
        files.append(path)
        place, words = first_line(path, warnings)
        base = path.parent if os.path.exists(path.parent / "constraints.ini") else Path.cwd()
    try:
        settings = _parse(words, base)
    except ConfigError as error:
        raise ConfigError(f"{place}{error}") from None
    return replace(settings, source=files[-1] if files else None, warnings=warnings)


def first_line(path: Path, warnings: list[str]) -> tuple[str, list[str]]:
    """The place and the words of the one line in a file that counts."""
    text = read_text(path, "the configuration file", if_missing="'securebroker init' makes one")
    lines = [
        (f"{path}:{number}: ", line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.lstrip().startswith(("#", ";"))
    ]
    if not lines:
        raise ConfigError(f"{path} holds no configuration; write a line such as 'SSLListener -p 5434'")
    warnings += [f"{place}ignored, as only the first line counts; join listeners with +" for place, _ in lines[1:]]
    place, line = lines[0]
    try:
        return place, split_words(line)
    except ConfigError as error:
        raise ConfigError(f"{place}{error}") from None


def _parse(words: list[str], base: Path) -> Settings:
    values: dict[str, dict[str, Any]] = {"broker": {}, "limits": {}}
    listeners = []
    for name, *arguments in _listener_parts(words):
        if listener_class(name) is None:
            advice = did_you_mean(name, LISTENER_CLASSES)
            if name.endswith(".ini"):
                advice = "write 'file NAME' for a configuration, or 'TCPListener --constraints NAME' for rules"
            raise ConfigError(f"unknown listener {quoted(name)}; {advice}")
        secure = listener_class(name) == "SSLListener"
        values |= {"listener": {}, "tls": {}}
        for written, switch, value in _switches(arguments):
            if switch.scope == "tls" and not secure:
                raise ConfigError(f"{written} has no effect on a TCPListener; for TLS, write SSLListener")
            if switch.repeats:
                value = (*values[switch.scope].get(switch.field, ()), value)
            elif switch.field in values[switch.scope]:
                raise ConfigError(f"{written} is given twice; keep one")
            values[switch.scope][switch.field] = value
        tls = None
        if secure:
            files = TlsFiles(**values["tls"])
            tls = TlsFiles(base / files.keystore, base / files.truststore, files.key and base / files.key)
        listeners.append(ListenerSettings(**values["listener"], tls=tls))
    addresses = [(listener.host, listener.port) for listener in listeners if listener.port]
    if len(set(addresses)) < len(addresses):
        raise ConfigError("two listeners have the same port; give each its own with -p")
    settings = Settings(listeners, **values["broker"], limits=Limits(**values["limits"]), base=base)
    return replace(settings, constraints=base / settings.constraints, data=base / settings.data)


def _listener_parts(words: list[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word == "+":
            parts.append([])
        else:
            parts[-1].append(word)
    if not all(parts):
        raise ConfigError("a + needs a listener on each side, as in 'SSLListener + TCPListener -p 1883'")
    return parts


def listener_class(word: str) -> str | None:
    """The listener that `word` names, in any letter case and with or without the prefix `connection.`."""
    return {name.lower(): name for name in LISTENER_CLASSES}.get(word.lower().removeprefix("connection."))


def _switches(arguments: list[str]) -> Iterator[tuple[str, Switch, object]]:
    words = iter(arguments)
    for word in words:
        name, equals, text = word.partition("=")
        if not name.startswith("-"):
            raise ConfigError(f"{quoted(word)} follows no switch; quote a value that has spaces")
        if name not in _BY_NAME:
            raise ConfigError(f"unknown switch {quoted(name)}; {did_you_mean(name, _BY_NAME)}")
        text = text if equals else next(words, "")
        if not text or text in _BY_NAME:
            raise ConfigError(f"{name} needs a value")
        try:
            yield name, _BY_NAME[name], _BY_NAME[name].parse(text)
        except ValueError as error:
            raise ConfigError(f"{name}: {error}") from None
