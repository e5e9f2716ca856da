"""Whether a chain that passed a handshake is trusted now: by the trust store, the CRLs and the clock.

OpenSSL judges only once, skips that for a resumed session, lets a pinned certificate act as a CA, and refuses
everybody once a CRL is out of date.
"""

import math
import ssl
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ..config.text import read_bytes
from ..errors import ConfigError
from ..logs import quoted
from .certificates import could_issue, date_trouble, is_meant_to_issue, show_time, subject_of, warning_time
from .keystores import pem_blocks
from .pem import UNREADABLE, extension, is_issued_by, parse_certificate


class Link(NamedTuple):
    """What is kept of one certificate of a connected client."""

    fingerprint: bytes
    issuer: bytes
    serial: int
    starts: float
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
        certificate.not_valid_before_utc.timestamp(),
        certificate.not_valid_after_utc.timestamp(),
    )
    if not could_issue(certificate):
        return link
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return link._replace(holder=certificate.subject.public_bytes() + key, certificate=certificate)


_der_of = lru_cache(maxsize=256)(ssl.PEM_cert_to_DER_cert)


def issuers_shown(tls: ssl.SSLObject) -> list[bytes] | None:
    """Of the peer's certificate, as DER. None for a resumed session, which has no chain."""
    chain = tls._sslobj.get_verified_chain()  # type: ignore[attr-defined]  # public from Python 3.13 on
    return [_der_of(each.public_bytes()) for each in chain[1:]] if chain else None


@lru_cache(maxsize=256)
def issuer_link(der: bytes) -> Link:
    """Shared, as most clients have the same issuers."""
    return link_of(parse_certificate(der))


class TrustStore:
    def __init__(self, certificates: Sequence[x509.Certificate], is_issuer: Callable[[x509.Certificate], bool]) -> None:
        """`is_issuer` decides for an entry that could be a CA or a device, and that issued no other entry."""
        self.certificates = certificates
        self.authorities: dict[bytes, Link] = {}
        self.pins: set[bytes] = set()
        self._parents: dict[bytes, Link] = {}
        issued = [each for each in certificates if each.issuer != each.subject]
        for certificate in sorted(certificates, key=lambda each: each.not_valid_after_utc):
            link = link_of(certificate)
            children = [link_of(each) for each in issued if is_issued_by(each, certificate)] if link.holder else []
            if is_meant_to_issue(certificate) or children or (link.holder and is_issuer(certificate)):
                self.authorities[link.holder] = link
                self._parents |= {child.fingerprint: link for child in children}
            else:
                self.pins.add(link.fingerprint)

    def __str__(self) -> str:
        return f"CAs: {len(self.authorities)}, pinned: {len(self.pins)}"

    def named(self, name: bytes) -> list[Link]:
        return [link for link in self.authorities.values() if link.holder.startswith(name)]

    def anchored(self, chain: Chain) -> Chain:
        """Up to its first certificate that is in the store, and with today's version of that."""
        if chain[0].fingerprint in self.pins:
            return chain[:1]
        top = next((n for n, link in enumerate(chain) if link.holder in self.authorities), None)
        return chain if top is None else (*chain[:top], self.authorities[chain[top].holder])

    def to_the_root(self, chain: Chain) -> Chain:
        while (parent := self._parents.get(chain[-1].fingerprint)) and parent not in chain:
            chain = (*chain, parent)
        return chain

    def doubts(self, now: float) -> Iterator[str]:
        for certificate in self.certificates:
            if trouble := date_trouble(certificate, now):
                yield f"the certificate of {subject_of(certificate)} {trouble}"


class Crl:
    def __init__(self, crl: x509.CertificateRevocationList) -> None:
        self.issuer = crl.issuer.public_bytes()
        self.issuer_name = quoted(crl.issuer.rfc4514_string())
        self.serials = frozenset(entry.serial_number for entry in crl)
        self.made = crl.last_update_utc.timestamp()
        self._due = crl.next_update_utc.timestamp() if crl.next_update_utc else math.inf
        self._crl = crl
        self._key_id = extension(crl, x509.AuthorityKeyIdentifier)
        self._signers: dict[bytes, bool] = {}
        self._proven_signer: Link | None = None
        self._is_left_over = False

    def is_signed_by(self, authority: Link) -> bool:
        if authority.holder not in self._signers:
            key: Any = authority.certificate and authority.certificate.public_key()
            try:
                is_signed = authority.holder.startswith(self.issuer) and self._crl.is_signature_valid(key)
            except UNREADABLE:
                is_signed = False
            self._signers[authority.holder] = is_signed
            self._proven_signer = authority if is_signed else self._proven_signer
        return self._signers[authority.holder]

    def yields_to(self, other: "Crl") -> bool:
        """Whether `other` is from the same CA, as far as that is known."""
        if self._proven_signer:
            return other.is_signed_by(self._proven_signer)
        return (other.issuer, other._key_id) == (self.issuer, self._key_id)

    def left_over(self) -> "Crl":
        kept = copy(self)
        kept._is_left_over = True
        return kept

    def signer(self, store: TrustStore) -> bytes | None:
        """Its CA's `holder`, if that is in the store."""
        return next((link.holder for link in store.named(self.issuer) if self.is_signed_by(link)), None)

    def doubts(self, store: TrustStore, now: float) -> Iterator[str]:
        if self._is_left_over:
            yield f"the list of {self.issuer_name} is gone from the file, and counts until the broker restarts"
        elif not self.signer(store):
            yield (
                f"no CA in the trust store signed the list of {self.issuer_name}; "
                "it counts only if that is an intermediate CA which clients send"
            )
        if now > warning_time(self.made, self._due):
            state = "has been out of date since" if now > self._due else "goes out of date on"
            yield f"the list of {self.issuer_name} {state} {show_time(self._due)}; its entries still count"


def read_crls(path: Path, store: TrustStore) -> list[Crl]:
    blocks = pem_blocks(read_bytes(path, "the CRL", if_missing="restore it, or give --crl none"), path, "X509 CRL")
    try:
        crls = [Crl(x509.load_der_x509_crl(der)) for der in blocks]
    except UNREADABLE:
        crls = []
    if not crls:
        raise ConfigError(f"{path.absolute()} holds no whole revocation list; restore it")
    # Beside a good list, one that does not verify may be left over from a CA's earlier key.
    if (named := [crl for crl in crls if store.named(crl.issuer)]) and not any(crl.signer(store) for crl in named):
        raise ConfigError(f"{path.absolute()} is not signed by {named[0].issuer_name}, which it names; restore it")
    return crls


class Objection(NamedTuple):
    kind: str
    cause: str


def judge(chain: Chain, store: TrustStore, crls: Sequence[Crl], now: float) -> Objection | None:
    """The cause completes "the certificate ..."."""
    chain = store.anchored(chain)
    if any(link.fingerprint in store.pins for link in chain[1:]):
        return Objection("untrusted", "is signed by a pinned certificate; if that is a CA, the broker needs --issuer")
    if chain[-1].fingerprint not in store.pins and chain[-1].holder not in store.authorities:
        return Objection("untrusted", "is not pinned, and not from a CA in the trust store")
    whole = store.to_the_root(chain)
    for depth, link in enumerate(whole):
        whose = "is from a CA that " if depth else ""
        for crl in crls:
            is_listed = link.serial in crl.serials and link.issuer == crl.issuer
            if is_listed and any(map(crl.is_signed_by, whole[depth + 1 : depth + 2] or store.named(link.issuer))):
                return Objection("revoked", f"{whose}has been revoked")
        if now > link.expires and depth < len(chain):
            return Objection("expired", f"{whose}has expired")
    return None
