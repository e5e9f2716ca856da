"""Whether a chain that passed a handshake is trusted now: by the trust store, the CRLs and the clock.

OpenSSL judges only once, skips that for a resumed session, lets a pinned certificate act as a CA, and refuses
everybody once a CRL is out of date.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ..config.text import read_bytes
from ..errors import ConfigError
from ..logs import quoted
from .certificates import (
    WARN_AHEAD_S,
    could_issue,
    date_trouble,
    is_meant_to_issue,
    show_time,
    subject_of,
)
from .keystores import pem_blocks
from .pem import UNREADABLE, is_issued_by


class Link(NamedTuple):
    """What is kept of one certificate of a connected client."""

    fingerprint: bytes
    issuer: bytes
    serial: int
    expires: float
    holder: bytes = b""
    """For a CA: its name and key, which stay the same when it is renewed."""
    certificate: x509.Certificate | None = None
    """For a CA."""


Chain = tuple[Link, ...]


def link_of(certificate: x509.Certificate) -> Link:
    link = Link(
        sha256(certificate.public_bytes(Encoding.DER)).digest(),
        certificate.issuer.public_bytes(),
        certificate.serial_number,
        certificate.not_valid_after_utc.timestamp(),
    )
    if not could_issue(certificate):
        return link
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return link._replace(holder=certificate.subject.public_bytes() + key, certificate=certificate)


@lru_cache(maxsize=256)
def issuer_link(der: bytes) -> Link:
    """Shared, as most clients have the same issuers."""
    return link_of(x509.load_der_x509_certificate(der))


class TrustStore:
    def __init__(self, certificates: Sequence[x509.Certificate], own_chain: Sequence[x509.Certificate]) -> None:
        """What issued the broker's `own_chain`, or another entry, is a CA whatever it looks like."""
        self.certificates = certificates
        self.authorities: dict[bytes, Link] = {}
        self.pins: set[bytes] = set()
        issued = [each for each in (*own_chain, *certificates) if each.issuer != each.subject]
        for certificate in sorted(certificates, key=lambda each: each.not_valid_after_utc):
            link = link_of(certificate)
            if is_meant_to_issue(certificate) or (link.holder and any(is_issued_by(c, certificate) for c in issued)):
                self.authorities[link.holder] = link
            else:
                self.pins.add(link.fingerprint)

    def __str__(self) -> str:
        return f"CAs: {len(self.authorities)}, pinned: {len(self.pins)}"

    def named(self, name: bytes) -> list[Link]:
        return [link for link in self.authorities.values() if link.holder.startswith(name)]

    def doubts(self, now: float) -> Iterator[str]:
        for certificate in self.certificates:
            if trouble := date_trouble(certificate, now):
                yield f"the certificate of {subject_of(certificate)} {trouble}"
            if (link := link_of(certificate)).holder and link.fingerprint in self.pins:
                yield (
                    f"{subject_of(certificate)} is taken for a pinned client, so what it signs is refused; "
                    "if it is a CA, reissue it with keyUsage=keyCertSign,cRLSign"
                )


class Crl:
    def __init__(self, crl: x509.CertificateRevocationList) -> None:
        self.issuer = crl.issuer.public_bytes()
        self.issuer_name = quoted(crl.issuer.rfc4514_string())
        self.serials = frozenset(entry.serial_number for entry in crl)
        self._crl = crl
        self._signers: dict[bytes, bool] = {}

    def is_signed_by(self, authority: Link) -> bool:
        if authority.holder not in self._signers:
            self._signers[authority.holder] = False
            with suppress(TypeError, ValueError, UnsupportedAlgorithm):
                if authority.certificate and authority.holder.startswith(self.issuer):
                    self._signers[authority.holder] = self._crl.is_signature_valid(authority.certificate.public_key())  # type: ignore[arg-type]
        return self._signers[authority.holder]

    def doubts(self, store: TrustStore, now: float) -> Iterator[str]:
        if not store.named(self.issuer):
            yield f"{self.issuer_name} is not in the trust store, so its list counts only where a client's chain has it"
        if due := self._crl.next_update_utc:
            left_s, life_s = due.timestamp() - now, (due - self._crl.last_update_utc).total_seconds()
            if left_s < min(WARN_AHEAD_S, life_s / 4):
                state = "has been out of date since" if left_s < 0 else "goes out of date on"
                yield f"the list of {self.issuer_name} {state} {show_time(due.timestamp())}; its entries still count"


def read_crls(path: Path, store: TrustStore) -> list[Crl]:
    blocks = pem_blocks(read_bytes(path, "the CRL", if_missing="restore it, or give --crl none"), path, "X509 CRL")
    try:
        crls = [Crl(x509.load_der_x509_crl(der)) for der in blocks]
    except UNREADABLE:
        crls = []
    if not crls:
        raise ConfigError(f"{path.absolute()} holds no whole revocation list; restore it")
    for crl in crls:
        if (named := store.named(crl.issuer)) and not any(map(crl.is_signed_by, named)):
            raise ConfigError(f"{path.absolute()} is not signed by {crl.issuer_name}, which it names; restore it")
    return crls


class Objection(NamedTuple):
    kind: str
    cause: str


def judge(chain: Chain, store: TrustStore, crls: Sequence[Crl], now: float) -> Objection | None:
    """The cause completes "the certificate ..."."""
    if chain[0].fingerprint in store.pins:
        chain = chain[:1]
    elif (top := next((n for n, link in enumerate(chain) if link.holder in store.authorities), None)) is not None:
        chain = (*chain[:top], store.authorities[chain[top].holder])
    if any(link.fingerprint in store.pins for link in chain[1:]):
        return Objection("untrusted", "is signed by a pinned certificate, which is no CA")
    if chain[-1].fingerprint not in store.pins and chain[-1].holder not in store.authorities:
        return Objection("untrusted", "is not from a CA in the trust store")
    for depth, link in enumerate(chain):
        whose = "is from a CA that " if depth else ""
        for crl in crls:
            is_listed = link.serial in crl.serials and link.issuer == crl.issuer
            if is_listed and any(map(crl.is_signed_by, chain[depth + 1 : depth + 2] or store.named(link.issuer))):
                return Objection("revoked", f"{whose}has been revoked")
        if now > link.expires:
            return Objection("expired", f"{whose}has expired")
    return None
