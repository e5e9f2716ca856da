"""What `pub` reads: a whole file, or a file or standard input by line."""

import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..errors import ConfigError, Rejected, SecureBrokerError
from .options import Encoding
from .output import remark, until_interrupted

if TYPE_CHECKING:
    from ..client import Client

READ_BYTES = 256 * 1024  # the lines of one read are published together
MAX_NAMED_FAILURES = 20  # lines that are named; the rest are counted


@contextmanager
def opened(path: Path | None) -> Iterator[BufferedReader]:
    """None and - are standard input."""
    if path is None or str(path) == "-":
        if sys.stdin is None:
            raise ConfigError("standard input is closed; give --file")
        yield cast(BufferedReader, sys.stdin.buffer)
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {path.absolute()}: {error.strerror}") from None
    with file:
        yield file


def read_all(path: Path) -> bytes:
    from ..client.arguments import MAX_PAYLOAD_BYTES

    with opened(path) as source:
        return source.read(MAX_PAYLOAD_BYTES + 1)


def publish_lines(
    client: "Client", topic: str, source: BufferedReader, encoding: Encoding, qos: int, retain: bool
) -> bool:
    """Returns whether any failed. One that does is named, and the rest go on."""
    published = failed = 0

    def fail(number: int, error: SecureBrokerError) -> None:
        nonlocal failed
        if not isinstance(error, Rejected | ConfigError):
            raise SecureBrokerError(f"stopped at line {number}: {error}")
        if (failed := failed + 1) <= MAX_NAMED_FAILURES:
            remark(f"line {number}: {'refused' if isinstance(error, Rejected) else 'error'}: {error}")

    with until_interrupted():
        for batch in _batches(source):
            payloads = {}
            for number, line in batch:
                try:
                    payloads[number] = encoding.decode(line)
                except ConfigError as error:
                    fail(number, error)
            results = client.publish_many(((topic, payload) for payload in payloads.values()), qos=qos, retain=retain)
            published += sum(map(bool, results))
            for number, result in zip(payloads, results, strict=True):
                if result.error:
                    fail(number, result.error)
    remark(f"published {published}" + f", and {failed} failed" * bool(failed))
    return bool(failed)


def _batches(source: BufferedReader) -> Iterator[list[tuple[int, bytes]]]:
    """Numbered lines, as soon as each has come, without their ends and without the blank ones."""
    from ..client.arguments import MAX_PAYLOAD_BYTES

    count, partial, is_over = 0, bytearray(), False
    while not is_over:
        is_over = not (data := source.read1(READ_BYTES))
        partial += data
        if not count and partial.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise ConfigError("the input is UTF-16; save it as UTF-8")
        if len(partial) > MAX_PAYLOAD_BYTES:
            raise ConfigError(f"line {count + 1} is longer than the {MAX_PAYLOAD_BYTES} bytes that MQTT carries")
        if is_over or b"\n" in data:
            end = len(partial) if is_over else partial.rindex(b"\n") + 1
            lines, partial = bytes(partial[:end]).removeprefix(b"" if count else BOM_UTF8).split(b"\n"), partial[end:]
            yield [(number, line.removesuffix(b"\r")) for number, line in enumerate(lines, count + 1) if line.strip()]
            count += len(lines) - 1
