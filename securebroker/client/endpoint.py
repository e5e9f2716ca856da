"""Where a broker is, and how to be trusted by it."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from urllib.parse import urlsplit

from ..config.settings import DEFAULT_PORT, format_address
from ..errors import ConfigError
from ..security.contexts import client_context

File = str | PathLike[str]


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    context: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{'mqtts' if self.context else 'mqtt'}://{format_address(self.host, self.port)}"


def make_endpoint(url: str, ca: File | None, cert: File | None, key: File | None) -> Endpoint:
    # The URL is never echoed, in case somebody has put a password in it.
    usage = "write mqtts://HOST:PORT for TLS, or mqtt://HOST:PORT for plain TCP"
    try:
        parts = urlsplit(url)
        port = DEFAULT_PORT if parts.port is None else parts.port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise ConfigError(f"the URL has no valid host or port; {usage}") from None
    if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname:
        raise ConfigError(f"the URL is not a broker's; {usage}")
    if "@" in parts.netloc or parts.path.strip("/") or parts.query or parts.fragment:
        raise ConfigError(f"the URL has more than a host and a port; {usage}")
    files = [None if file is None else Path(file) for file in (ca, cert, key)]
    if parts.scheme == "mqtts":
        return Endpoint(parts.hostname, port, client_context(*files))
    if any(files):
        raise ConfigError("certificates are given, but mqtt:// would not use them; write mqtts:// for TLS")
    return Endpoint(parts.hostname, port, None)
