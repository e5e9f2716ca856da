"""The server's side of TLS on one connection, without I/O.

asyncio's own TLS costs ten times the memory for each connection, and hides why a handshake failed.
"""

import ssl
from contextlib import suppress

from ..security.identity import identity_of

RECORD_BYTES = 16384  # the most plain text that one TLS record holds
SLICE_BYTES = 65536  # a BIO never shrinks, so large data passes through it in slices

_CAUSES = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate; 'securebroker certs issue NAME' makes one",
    "TLSV1_ALERT_UNKNOWN_CA": "it does not trust the broker's certificate; give it the CA that signed that",
    "SSLV3_ALERT_BAD_CERTIFICATE": "it refused the broker's certificate; does that name the host it dialled?",
    "WRONG_VERSION_NUMBER": "it speaks plain text, and this port needs TLS",
    "HTTP_REQUEST": "it speaks plain HTTP, and this port needs TLS",
    "UNSUPPORTED_PROTOCOL": "it offers nothing newer than TLS 1.1",
    "NO_SHARED_CIPHER": "it offers no cipher suite with forward secrecy and AEAD for the broker's key",
}
_UNKNOWN_ISSUER = (
    2,
    7,
    18,
    19,
    20,
    21,
)  # OpenSSL's X509_V_ERR_ codes for a chain that ends outside the store


class TlsFailure(Exception):
    """Its text says why, in words for the log."""


class TlsLayer:
    __slots__ = ("_incoming", "_outgoing", "_tls", "ended", "identity")

    def __init__(self, context: ssl.SSLContext) -> None:
        self.identity: str | None = None
        """Set when the handshake has succeeded."""
        self.ended = False
        """The peer has said that it will send no more."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> bytes:
        """The plain text that `data` completes. Afterwards, even on failure, there may be output to take."""
        parts: list[bytes] = []
        incoming, read = self._incoming, self._tls.read
        for start in range(0, len(data), SLICE_BYTES):
            incoming.write(data[start : start + SLICE_BYTES])
            try:
                if self.identity is None:
                    self._shake_hands()
                while incoming.pending:
                    if not (part := read(RECORD_BYTES)):
                        self.ended = True
                        return b"".join(parts)
                    parts.append(part)
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError as error:
                raise TlsFailure(_explain(error)) from None
        return b"".join(parts)

    def encrypt(self, data: bytes) -> bytes:
        parts = []
        for start in range(0, len(data), SLICE_BYTES):
            try:
                self._tls.write(data[start : start + SLICE_BYTES])
            except ssl.SSLError as error:  # as when the peer has left a message of TLS's own half sent
                raise TlsFailure(_explain(error)) from None
            parts.append(self._outgoing.read())
        return b"".join(parts)

    def take_output(self) -> bytes:
        """What TLS itself has to say: handshake messages and alerts."""
        return self._outgoing.read()

    def close(self) -> bytes:
        if self.identity is not None:
            with suppress(ssl.SSLError):  # it would wait for the peer's own goodbye, which is of no interest
                self._tls.unwrap()
        return self._outgoing.read()

    def _shake_hands(self) -> None:
        self._tls.do_handshake()
        self.identity = identity_of(self._tls.getpeercert() or {})
        if self.identity is None:
            raise TlsFailure("its certificate gives no identity; it needs a CN or SAN other than 'anonymous'")


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _UNKNOWN_ISSUER:
            return "its certificate is not from a CA in the trust store"
        return f"its certificate is refused: {error.verify_message}"
    reason = getattr(error, "reason", None) or "it broke off in the middle of a TLS message"
    return _CAUSES.get(reason) or (reason.lower().replace("_", " ") if reason.isupper() else reason)
