"""Which names a certificate may have. Whatever becomes part of a path passes through here first."""

import ipaddress
import re
import socket
from collections.abc import Collection, Iterable, Sequence

from cryptography import x509

from ...errors import ConfigError
from ...logs import quoted
from ..identity import ANONYMOUS

CA = "ca"
BROKER = "broker"
CRL = "crl"

_CLIENT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")  # a safe file name, and short enough for a CN
_RESERVED_NAMES = (CA, BROKER, CRL, ANONYMOUS)
_HOST_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")


def client_names(names: Sequence[str], also: Collection[str] = ()) -> list[str]:
    """Without repeats. `also` are the reserved names that the command takes."""
    for name in names:
        if not _CLIENT_NAME.fullmatch(name):
            raise ConfigError(
                f"{quoted(name)} cannot name a client; use up to 64 letters, digits and . _ @ -, "
                "starting with a letter or digit"
            )
        if name.lower() in _RESERVED_NAMES and name not in also:
            raise ConfigError(f"the name {quoted(name)} is reserved; give the name of a client")
    return list(dict.fromkeys(names))


def refuse_case_twins(names: Sequence[str], present: Collection[str]) -> None:
    """On macOS and Windows, Pump.key and pump.key are one file."""
    spellings = {name.lower(): name for name in present}
    for name in names:
        if name not in present and (twin := spellings.setdefault(name.lower(), name)) != name:
            raise ConfigError(f"{quoted(name)} and {quoted(twin)} differ only in case; use one spelling")


def broker_hosts(wanted: Iterable[x509.GeneralName]) -> list[x509.GeneralName]:
    local = ["localhost", "127.0.0.1", "::1"]
    if _HOST_NAME.fullmatch(own_name := socket.gethostname().lower()):
        local.append(own_name)
    return list(dict.fromkeys([*map(host_entry, local), *wanted]))


def host_entry(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        pass
    try:
        name = host.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    if not _HOST_NAME.fullmatch(name):
        raise ConfigError(f"{quoted(host)} is not a host; write a name or an IP address, with no scheme or port")
    return x509.DNSName(name)
