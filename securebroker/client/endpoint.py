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
    if not isinstance(url, str):
        raise ConfigError(f"the URL must be a str; {usage}")
    for name, file in (("ca", ca), ("cert", cert), ("key", key)):
        if not isinstance(file, str | PathLike | None):  # not echoed either, as it may be a key's own bytes
            raise ConfigError(f"{name} must be the path of a file")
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
    if any("-----BEGIN" in str(file) for file in (ca, cert, key)):
        raise ConfigError("ca, cert and key must be paths of files, not their contents")
    files = [None if file is None else Path(file) for file in (ca, cert, key)]
    if parts.scheme == "mqtts":
        return Endpoint(parts.hostname, port, client_context(*files))
    if any(files):
        raise ConfigError("certificates are given, but mqtt:// would not use them; write mqtts:// for TLS")
    return Endpoint(parts.hostname, port, None)
