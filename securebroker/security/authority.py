"""A small certificate authority in a folder: NAME.pem and NAME.key for the CA, the broker and each client."""

import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ..config.text import read_bytes
from ..errors import ConfigError
from ..logs import quoted
from .identity import ANONYMOUS

CA_LIFETIME = timedelta(days=3650)
LIFETIME = timedelta(days=820)  # Apple's TLS stack refuses a server certificate that spans more than 825
BACKDATING = timedelta(days=1)  # for devices whose clock is behind, or set to the wrong time zone
DEFAULT_CLIENTS = ("admin", "client")

_CLIENT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")  # a safe file name, and short enough for a CN
_RESERVED_NAMES = ("ca", "broker", "crl", ANONYMOUS)
_HOST_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")

_SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Issued:
    what: str
    certificate: Path
    key: Path
    expires: datetime

    def __str__(self) -> str:
        return f"Issued {self.what}, valid until {self.expires:%Y-%m-%d}: {self.certificate}, key {self.key}"


class Authority:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def init(self, hosts: Sequence[str] = (), clients: Sequence[str] = (), force: bool = False) -> Iterator[Issued]:
        """Makes what is missing of the CA, the broker's certificate and the clients'.

        `force` replaces the broker's certificate, keeping its names. Nothing replaces a CA.
        """
        wanted = [_host_entry(host) for host in hosts]
        clients = _client_names([*DEFAULT_CLIENTS, *clients])
        # A key may have been moved to its device on purpose. A key without its certificate is an accident.
        for name in ("ca", *(() if force else ("broker",)), *clients):
            if self._exists(name) and not os.path.lexists(self._certificate(name)):
                path = self._certificate(name).absolute()
                raise ConfigError(f"{path} is missing but its key is here; restore it, or move the key away")
        if not self._exists("ca"):
            if orphans := [name for name in ("broker", *clients) if self._exists(name)]:
                raise ConfigError(
                    f"{self._certificate(orphans[0]).absolute()} is here but its CA is not; "
                    "restore ca.pem, or move the old certificates away to start afresh"
                )
            yield self._create_ca()
        if not self._exists("broker"):
            yield self._issue_broker(wanted)
        elif force:
            yield self._issue_broker([*self._broker_hosts(), *wanted])
        elif missing := [str(entry.value) for entry in wanted if entry not in self._broker_hosts()]:
            raise ConfigError(
                f"{self._certificate('broker').absolute()} does not name {', '.join(missing)}; "
                "add --force to replace it"
            )
        yield from self.issue([name for name in clients if not self._exists(name)])

    def issue(self, names: Sequence[str], force: bool = False) -> Iterator[Issued]:
        """Issues client certificates. Every name is checked before any file is written."""
        names = _client_names(names)
        if not force and (taken := [name for name in names if self._exists(name)]):
            raise ConfigError(f"{self._certificate(taken[0]).absolute()} exists; add --force to replace it")
        for name in names:
            usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])  # so it cannot pose as the broker
            yield self._issue(name, f'a client certificate for "{name}"', [usage])

    def _certificate(self, name: str) -> Path:
        return self.folder / f"{name}.pem"

    def _key(self, name: str) -> Path:
        return self.folder / f"{name}.key"

    def _exists(self, name: str) -> bool:
        return os.path.lexists(self._certificate(name)) or os.path.lexists(self._key(name))

    def _create_ca(self) -> Issued:
        key = ec.generate_private_key(ec.SECP256R1())
        # Two CAs with one name confuse trust stores, and the errors that come from them.
        name = _name(f"securebroker CA {secrets.token_hex(4)}")
        builder = _builder(name, key, name, datetime.now(UTC) + CA_LIFETIME, is_ca=True)
        return self._save("ca", "a certificate authority", builder.sign(key, hashes.SHA256()), key)

    def _issue_broker(self, wanted: list[x509.GeneralName]) -> Issued:
        local = ["localhost", "127.0.0.1", "::1"]
        if _HOST_NAME.fullmatch(own_name := socket.gethostname().lower()):
            local.append(own_name)
        hosts = list(dict.fromkeys([*map(_host_entry, local), *wanted]))
        extensions = [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(hosts),
        ]
        listed = ", ".join(str(host.value) for host in hosts)
        return self._issue("broker", f"the broker's certificate for {listed}", extensions)

    def _issue(self, name: str, what: str, extensions: Sequence[x509.ExtensionType]) -> Issued:
        ca, ca_key = self._load_ca()
        key = ec.generate_private_key(ec.SECP256R1())
        expires = min(datetime.now(UTC) + LIFETIME, ca.not_valid_after_utc)
        builder = _builder(_name(name), key, ca.subject, expires, is_ca=False)
        for extension in (*extensions, _key_identifier(ca, ca_key)):
            builder = builder.add_extension(extension, critical=False)
        return self._save(name, what, builder.sign(ca_key, hashes.SHA256()), key)

    def _load(self, name: str) -> x509.Certificate:
        path = self._certificate(name)
        data = read_bytes(path, "the certificate")
        try:
            return x509.load_pem_x509_certificate(data)
        except ValueError:
            raise ConfigError(f"{path.absolute()} is not a PEM certificate; restore it") from None

    def _load_ca(self) -> tuple[x509.Certificate, _SigningKey]:
        if not self._exists("ca"):
            raise ConfigError(f"there is no CA in {self.folder.absolute()}; run 'securebroker certs init' first")
        ca, path = self._load("ca"), self._key("ca").absolute()
        data = read_bytes(path, "the CA's key", if_missing="issuing a certificate needs it")
        try:
            key = serialization.load_pem_private_key(data, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise ConfigError(f"{path} is not an unencrypted PEM key; restore it") from None
        if not isinstance(key, _SigningKey) or key.public_key() != ca.public_key():
            raise ConfigError(f"{path} is not the EC or RSA key of the ca.pem beside it; restore the pair")
        if ca.not_valid_after_utc < datetime.now(UTC):
            raise ConfigError(f"the CA in {self.folder.absolute()} has expired; make a new one in an empty folder")
        return ca, key

    def _broker_hosts(self) -> list[x509.GeneralName]:
        if not os.path.exists(self._certificate("broker")):
            return []
        found = (extension.value for extension in self._load("broker").extensions)
        return [host for value in found if isinstance(value, x509.SubjectAlternativeName) for host in value]

    def _save(self, name: str, what: str, certificate: x509.Certificate, key: _SigningKey) -> Issued:
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _write(self._key(name), secret, 0o600, replace=name != "ca")
            _write(self._certificate(name), certificate.public_bytes(pem), 0o644, replace=name != "ca")
        except OSError as error:
            raise ConfigError(f"cannot write in {self.folder.absolute()}: {error.strerror}") from None
        return Issued(what, self._certificate(name), self._key(name), certificate.not_valid_after_utc)


def _write(path: Path, data: bytes, mode: int, *, replace: bool) -> None:
    """Always makes a new file, so that `mode` holds from its first byte and no link is followed."""
    target = path.with_name(f".{path.name}.{secrets.token_hex(4)}") if replace else path
    with open(target, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    target.replace(path)


def _client_names(names: Sequence[str]) -> list[str]:
    for name in names:
        if not _CLIENT_NAME.fullmatch(name):
            raise ConfigError(
                f"{quoted(name)} cannot name a client; use up to 64 letters, digits and . _ @ -, "
                "starting with a letter or digit"
            )
        if name.lower() in _RESERVED_NAMES:
            raise ConfigError(f"the name {quoted(name)} is reserved; choose another for the client")
    return list(dict.fromkeys(names))


def _host_entry(host: str) -> x509.GeneralName:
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


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_identifier(ca: x509.Certificate, ca_key: _SigningKey) -> x509.AuthorityKeyIdentifier:
    try:
        own = ca.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
    except x509.ExtensionNotFound:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own)


def _builder(
    subject: x509.Name, key: _SigningKey, issuer: x509.Name, expires: datetime, *, is_ca: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - BACKDATING)
        .not_valid_after(expires)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
