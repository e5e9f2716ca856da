"""How a command finds the broker of the folder that it runs in."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.line import DEFAULT_FILE, load_settings
from ..config.text import read_bytes
from ..errors import ConfigError
from ..logs import quoted


@dataclass(frozen=True)
class Access:
    url: str | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


def discover(given: Access, name: str | None, *, admin: bool = False) -> Access:
    """Fills in from ./broker.ini what is not `given`. `name` picks a certificate by its name, and
    without one, `admin` picks an administrator's.
    """
    if name is not None and given.cert is not None:
        raise ConfigError("--as and --cert each choose a certificate; give one of them")
    if given.url is not None:
        folder = given.ca.parent if given.ca else Path("certs")
        if admin and name is None and given.ca and not given.cert and os.path.exists(folder / "admin.pem"):
            name = "admin"
        return given if name is None else replace(given, cert=_named(folder, name))
    if not os.path.exists(DEFAULT_FILE):
        raise ConfigError(f"there is no {Path(DEFAULT_FILE).absolute()} to find the broker by; give --url")
    settings = load_settings([])
    listeners = settings.listeners
    listener = next((listener for listener in listeners if listener.tls), listeners[0])
    if listener.port == 0:
        raise ConfigError(f"{DEFAULT_FILE} lets the broker take any free port; give --url")
    if listener.tls is None:
        if name is not None:
            raise ConfigError(f"--as needs TLS, and {DEFAULT_FILE} has no SSLListener")
        return replace(given, url=listener.local_url)
    trusted = listener.tls.truststore
    cert = given.cert or _named(trusted.parent, name or (settings.admins[0] if admin else "client"))
    return Access(listener.local_url, given.ca or trusted, cert, given.key)


def _named(folder: Path, name: str) -> Path:
    path = folder / f"{name}.pem"
    advice = "make it with 'securebroker certs issue NAME', or give --cert"
    read_bytes(path, f"the certificate for {quoted(name)}", if_missing=advice)
    return path
