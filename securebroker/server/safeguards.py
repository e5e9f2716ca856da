"""A store remembers that it ran with access rules or a CRL, so that losing the file does not quietly let people in."""

from collections.abc import Sequence

from ..config.settings import OptionalFile
from ..core.journal import Journal
from ..errors import ConfigError
from .listeners import Entrance
from .parts import AccessRules


class Safeguards:
    def __init__(self, access: AccessRules, entrances: Sequence[Entrance], remembered: set[str]) -> None:
        """Raises ConfigError if one is missing, and the line does not say that this is meant."""
        self._access = access
        self._lists = [entrance.gate.revocations for entrance in entrances if entrance.gate.revocations]
        self._remembered = remembered
        for name, (is_in_force, files) in self._states().items():
            if name in remembered and not is_in_force and files and all(file.path for file in files):
                raise ConfigError(
                    f"this store has run with {files[0].path}, which is missing; restore it, or give --{name} none"
                )

    def _states(self) -> dict[str, tuple[bool, list[OptionalFile]]]:
        return {
            "access": (self._access.value is not None, [self._access.file]),
            "crl": (any(part.value for part in self._lists), [part.file for part in self._lists]),
        }

    def record(self, journal: Journal) -> None:
        for name, (is_in_force, files) in self._states().items():
            if files and is_in_force != (name in self._remembered):
                self._remembered ^= {name}
                journal.changes.safeguards[name] = is_in_force or None
                journal.sync()
