"""TLS contexts for both ends, from PEM files, with errors that name the file at fault."""

import ssl
from pathlib import Path

from ..config.settings import TlsFiles
from ..config.text import read_bytes
from ..errors import ConfigError

_FORWARD_SECRET_AEAD = "ECDHE+AESGCM:ECDHE+CHACHA20"  # for TLS 1.2; the suites of 1.3 all are
_HOW_TO_MAKE = "'securebroker certs init' makes a CA and certificates"


def server_context(files: TlsFiles) -> ssl.SSLContext:
    """A context that admits only clients with a certificate from the trust store."""
    context = _context(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_ciphers(_FORWARD_SECRET_AEAD)
    # A resumed session skips the check of the certificate, and issuing tickets slows every handshake.
    context.num_tickets = 0
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    _load_pair(context, files.keystore, files.key)
    _load_trust(context, files.truststore)
    return context


def doubt_about(context: ssl.SSLContext, keystore: Path) -> str | None:
    """Why clients will refuse the certificate that `context` shows, even if they trust its CA."""
    trusting = _context(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    _load_trust(trusting, keystore)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
    for end in (client, server, client):
        try:
            end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            advice = "'securebroker certs init --force' issues a new one"
            return f"clients will refuse {keystore} ({error.verify_message}); {advice}"
        except ssl.SSLError:  # it waits for the other end
            continue
    return None


def client_context(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    """A context that verifies the broker and its host name. With no `ca`, the system's are trusted."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    if ca is None:
        context.load_default_certs()
    else:
        _load_trust(context, ca)
    if cert is not None:
        _load_pair(context, cert, key)
    elif key is not None:
        raise ConfigError(f"the key {key} is of no use without its certificate; give that too")
    return context


def _context(protocol: "ssl._SSLMethod") -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that an intermediate CA can be the one trusted
    return context


def _read_pem(path: Path, what: str, label: str) -> bytes:
    data = read_bytes(path, what, if_missing=_HOW_TO_MAKE)
    if f"{label}-----".encode() not in data:
        raise ConfigError(f"{what} {path.absolute()} holds no {label.lower()} in PEM form; {_HOW_TO_MAKE}")
    return data


def _load_trust(context: ssl.SSLContext, path: Path) -> None:
    _read_pem(path, "the CA file", "CERTIFICATE")
    try:
        context.load_verify_locations(cafile=path)
    except ssl.SSLError:
        raise ConfigError(f"the CA file {path.absolute()} is damaged; copy it again") from None


def _load_pair(context: ssl.SSLContext, cert: Path, key: Path | None) -> None:
    holds_key = b"PRIVATE KEY-----" in _read_pem(cert, "the certificate file", "CERTIFICATE")
    key = (key or (cert if holds_key else cert.with_suffix(".key"))).absolute()
    _read_pem(key, "the key file", "PRIVATE KEY")

    def never_prompt() -> str:
        raise ConfigError(f"the key {key} is encrypted; 'openssl pkey -in {key.name} -out NEW.key' decrypts it")

    try:
        context.load_cert_chain(cert, key, password=never_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"the key {key} does not belong to the certificate {cert.absolute()}") from None
        cause = (error.reason or "one of them is damaged").lower().replace("_", " ")
        raise ConfigError(f"cannot use the certificate {cert.absolute()} with the key {key}: {cause}") from None
