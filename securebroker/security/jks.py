"""Java's own key store format, which no maintained library reads."""

import hashlib
from hmac import compare_digest
from typing import NamedTuple

from . import der

MAGIC = b"\xfe\xed\xfe\xed"
_KEY, _CERTIFICATE = 1, 2
_DIGEST_BYTES = 20


class KeyEntry(NamedTuple):
    alias: str
    sealed: bytes
    chain: list[bytes]

    def unseal(self, password: str) -> bytes | None:
        """The key as PKCS#8, or None for the wrong password."""
        secret = password.encode("utf-16-be", "surrogatepass")
        block, body, check = self.sealed[:_DIGEST_BYTES], self.sealed[20:-20], self.sealed[-_DIGEST_BYTES:]
        stream = bytearray()
        while len(stream) < len(body):
            stream += (block := hashlib.sha1(secret + block).digest())
        key = bytes(a ^ b for a, b in zip(body, stream, strict=False))
        return key if compare_digest(hashlib.sha1(secret + key).digest(), check) else None


class Jks:
    """Raises ValueError for a damaged file."""

    def __init__(self, data: bytes) -> None:
        self.keys: list[KeyEntry] = []
        self.trusted: list[bytes] = []
        self._data, self._at = data, len(MAGIC)
        if self._number(4) != 2:
            raise ValueError("its version is not 2")
        for _ in range(self._number(4)):
            tag, alias = self._number(4), self._sized(2).decode(errors="replace")
            self._take(8)  # when it was made
            if tag == _KEY:
                sealed = _octets(self._sized(4))
                self.keys.append(KeyEntry(alias, sealed, [self._certificate() for _ in range(self._number(4))]))
            elif tag == _CERTIFICATE:
                self.trusted.append(self._certificate())
            else:
                raise ValueError("an entry is of no known kind")
        if len(data) - self._at != _DIGEST_BYTES:
            raise ValueError("it does not end where it should")

    def is_sealed_by(self, password: str) -> bool:
        signed = password.encode("utf-16-be", "surrogatepass") + b"Mighty Aphrodite" + self._data[:-_DIGEST_BYTES]
        return compare_digest(hashlib.sha1(signed).digest(), self._data[-_DIGEST_BYTES:])

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._data):
            raise ValueError("it is cut short")
        return self._data[self._at - count : self._at]

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width))

    def _sized(self, width: int) -> bytes:
        return self._take(self._number(width))

    def _certificate(self) -> bytes:
        self._sized(2)  # X.509
        return self._sized(4)


def _octets(encrypted_key_info: bytes) -> bytes:
    """The second part of a DER sequence of an algorithm and an octet string."""
    match der.bodies(b"".join(der.bodies(encrypted_key_info))):
        case [_, octets]:
            return octets
    raise ValueError("a key is malformed")
