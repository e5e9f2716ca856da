"""Commands that publish and subscribe."""

import os
import re
import signal
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import SecureBrokerError
from ..logs import printable, quoted

if TYPE_CHECKING:
    from ..client import Client, Message

app = typer.Typer()

Url = Annotated[str | None, typer.Option(envvar="SECUREBROKER_URL", help="mqtts://HOST:PORT; else ./broker.ini's.")]
Ca = Annotated[Path | None, typer.Option(envvar="SECUREBROKER_CA", help="CA that signed the broker's certificate.")]
Cert = Annotated[Path | None, typer.Option(envvar="SECUREBROKER_CERT", help="This client's certificate.")]
Key = Annotated[Path | None, typer.Option(envvar="SECUREBROKER_KEY", help="Its key, if not in or beside it.")]
As = Annotated[str | None, typer.Option("--as", metavar="NAME", help="Use certs/NAME.pem, not certs/client.pem.")]
Qos = Annotated[int, typer.Option("--qos", "-q", min=0, max=2, help="At most, at least or exactly once.")]

_NEGATIVE_NUMBER = re.compile(r"-\.?[0-9].*")


def _client(
    url: str | None,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
    name: str | None,
    session: str | None = None,
    fresh: bool = False,
) -> "Client":
    from ..client import Client
    from ..client.discovery import Access, discover

    found = discover(Access(url, ca, cert, key), name)
    assert found.url is not None
    return Client(found.url, ca=found.ca, cert=found.cert, key=found.key, session=session, fresh=fresh)


def shield_numbers(words: list[str]) -> list[str]:
    """Moves a negative number behind `--`, so that `pub sensors/7/temp -5` publishes it."""
    numbers = [word for word in words if _NEGATIVE_NUMBER.fullmatch(word)]
    if words[:1] != ["pub"] or len(numbers) != 1 or "--" in words:
        return words
    return [*(word for word in words if word not in numbers), "--", *numbers]


@app.command("pub")
def pub(
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    message: Annotated[str | None, typer.Argument(metavar="[MESSAGE]", help="Else all of standard input.")] = None,
    qos: Qos = 1,
    retain: Annotated[bool, typer.Option("--retain", "-r", help="Keep it for later subscribers.")] = False,
    url: Url = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    name: As = None,
) -> None:
    """Publish one message. If the broker refuses it, print why and exit 1.

    \b
      securebroker pub sensors/7/temp 21.5
      securebroker pub --retain --as pump-7 devices/7/status '{"on": true}'
    """
    client = _client(url, ca, cert, key, name)
    payload = _piped_input() if message is None else os.fsencode(message)
    with client:
        client.publish(topic, payload, qos=qos, retain=retain)


def _piped_input() -> bytes:
    from ..client.arguments import MAX_PAYLOAD_BYTES

    return b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MAX_PAYLOAD_BYTES + 1)


@app.command("sub")
def sub(
    topic_filter: Annotated[str, typer.Argument(metavar="FILTER")],
    session: Annotated[str | None, typer.Option(metavar="ID", help="Have messages kept while away.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="First discard all that the session holds.")] = False,
    count: Annotated[int | None, typer.Option("--count", "-n", min=0, help="Exit after this many.")] = None,
    qos: Qos = 1,
    url: Url = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    name: As = None,
) -> None:
    """Print the topic and payload of each message, one a line, until Ctrl-C.

    \b
      securebroker sub 'sensors/#'
      securebroker sub 'sensors/#' --session display --count 10
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _client(url, ca, cert, key, name, session, fresh) as client:
        messages = client.subscribe(topic_filter, qos=qos)
        if "*" in topic_filter:
            print("warning: * is an ordinary character; the wildcards are + and #", file=sys.stderr)
        print(f"subscribed to {quoted(topic_filter)}", file=sys.stderr)
        for message in islice(messages, count):
            try:
                print(_line(message), flush=True)
            except OSError as error:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
                if isinstance(error, BrokenPipeError):  # the reader has all that it wants
                    return
                raise SecureBrokerError(f"cannot write the output: {error.strerror}") from None
            message.ack()


def _line(message: "Message") -> str:
    text = f"{message.topic} {message.payload.decode(errors='backslashreplace')}"
    return printable(text, len(text))
