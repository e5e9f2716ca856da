"""Reading certificates, requests and revocation lists."""

import binascii
import re
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.x509.oid import NameOID

E = TypeVar("E", bound=x509.ExtensionType)

UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
"""What the library raises for damaged input."""


def block_pattern(label: str) -> re.Pattern[str]:
    return re.compile(f"-----BEGIN {label}-----([^-]*)(-----END {label}-----)?")


def blocks(text: str, label: str) -> list[bytes]:
    """As DER. Raises ValueError if there is none, or one is damaged."""
    found = block_pattern(label).findall(text)
    if not found or not all(end for _, end in found):
        raise ValueError(label)
    return [binascii.a2b_base64("".join(body.split()), strict_mode=True) for body, _ in found]


def parse_certificate(der: bytes) -> x509.Certificate:
    certificate = x509.load_der_x509_certificate(der)
    _ = certificate.subject, certificate.issuer, certificate.extensions, certificate.public_key()  # parsed on first use
    _ = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return certificate


def extension(holder: x509.Certificate | x509.CertificateRevocationList, kind: type[E]) -> E | None:
    return next((each.value for each in holder.extensions if isinstance(each.value, kind)), None)


def common_name(certificate: x509.Certificate) -> str:
    return next((str(each.value) for each in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)), "")


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (*UNREADABLE, InvalidSignature):
        return False
    return True
