"""The parts of a broker's configuration that can be reloaded."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.line import first_line
from ..config.settings import Settings, TlsFiles
from ..constraints import Constraints, load_constraints, parse_constraints
from ..errors import ConfigError
from ..security.contexts import doubt_about, server_context
from .reload import Reloadable


class Rules(Reloadable[Constraints]):
    name = "constraints"

    def __init__(self, settings: Settings, text: str | None) -> None:
        """`text` stands in for the constraints file. The schemas that it names are files all the same."""
        self._settings, self._text = settings, text
        super().__init__()

    def load(self) -> Constraints:
        if self._text is None:
            return load_constraints(self._settings.constraints)
        return parse_constraints(self._text, "<constraints>", self._settings.base)

    def report(self) -> tuple[str, Sequence[str]]:
        return f"constraints: {self.value.source} ({self.value.summary()})", self.value.warnings

    def vet(self, fresh: Constraints) -> None:
        if self.value.rule_count and not fresh.rule_count:
            raise ConfigError(f"{fresh.source} has no rules any more; if that is meant, run 'securebroker reload'")


class Tls(NamedTuple):
    context: ssl.SSLContext
    doubt: str | None


class Certificates(Reloadable[Tls]):
    name = "certificates"

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        super().__init__()

    def load(self) -> Tls:
        context = server_context(self._files)
        return Tls(context, doubt_about(context, self._files.keystore))

    def report(self) -> tuple[str, Sequence[str]]:
        doubt = self.value.doubt
        return f"certificates: {self._files.keystore}, {self._files.truststore}", [doubt] if doubt else []


class Line(Reloadable[list[str]]):
    """It cannot be reloaded, but whoever edits it should hear so."""

    name = "configuration"

    def __init__(self, path: Path) -> None:
        self._path, self.value = path, []
        super().__init__()

    def load(self) -> list[str]:
        _, words = first_line(self._path, [])
        if self.value and words != self.value:
            raise ConfigError(f"{self._path} has changed, and that takes a restart")
        return words

    def report(self) -> tuple[str, Sequence[str]]:
        return "", ()
