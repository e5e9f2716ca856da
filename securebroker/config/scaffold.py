"""The files that a new broker starts from."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from ..errors import ConfigError

TEMPLATES = ("broker.ini", "constraints.ini")


def write_templates(folder: Path) -> Iterator[str]:
    """Writes those that are missing, and says what became of each."""
    for name in TEMPLATES:
        try:
            with (folder / name).open("xb") as file:
                file.write(files(__package__).joinpath("templates").joinpath(name).read_bytes())
        except FileExistsError:
            yield f"Kept {name}, which was already here"
        except OSError as error:
            raise ConfigError(f"cannot write {(folder / name).absolute()}: {error.strerror}") from None
        else:
            yield f"Wrote {name}"
