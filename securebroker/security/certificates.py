"""What can be told of a certificate by looking at it."""

from collections.abc import Iterator
from datetime import UTC, datetime

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from ..logs import quoted
from .identity import ANONYMOUS
from .pem import common_name, extension

WARN_AHEAD_S = 30 * 86400  # or a quarter of its life, for a certificate that is renewed often


def identity_of(certificate: x509.Certificate) -> str | None:
    """The CN, else the first DNS or URI SAN."""
    names = [common_name(certificate)]
    alternatives = extension(certificate, x509.SubjectAlternativeName) or ()
    names += [name.value for name in alternatives if isinstance(name, x509.DNSName | x509.UniformResourceIdentifier)]
    identity = next(filter(None, names), None)
    return None if identity == ANONYMOUS else identity


def subject_of(certificate: x509.Certificate) -> str:
    return quoted(certificate.subject.rfc4514_string())


def could_issue(certificate: x509.Certificate) -> bool:
    """Whether OpenSSL would take it for a CA."""
    basics = extension(certificate, x509.BasicConstraints)
    return basics.ca if basics else certificate.version is x509.Version.v1 and certificate.subject == certificate.issuer


def is_meant_to_issue(certificate: x509.Certificate) -> bool:
    """`openssl req -x509` marks whatever it makes as a CA, so that mark alone does not tell a CA from a device."""
    if usage := extension(certificate, x509.KeyUsage):
        return could_issue(certificate) and usage.key_cert_sign
    return could_issue(certificate) and certificate.subject != certificate.issuer


def serves(certificate: x509.Certificate, purpose: x509.ObjectIdentifier) -> bool:
    purposes = extension(certificate, x509.ExtendedKeyUsage)
    return purposes is None or purpose in purposes


def show_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def warning_time(start: float, end: float) -> float:
    return end - min(WARN_AHEAD_S, (end - start) / 4)


def date_trouble(certificate: x509.Certificate, now: float) -> str | None:
    """Completes "the certificate ...", if it is out of date or soon will be."""
    start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
    if now < start:
        return f"is not valid before {show_time(start)}; check the clocks"
    if now > end:
        return f"expired on {show_time(end)}; renew it"
    return f"expires on {show_time(end)}; renew it" if now > warning_time(start, end) else None


def unfit_for_a_broker(certificate: x509.Certificate) -> Iterator[str]:
    """Each completes "the certificate ..."."""
    if not serves(certificate, ExtendedKeyUsageOID.SERVER_AUTH):
        yield "is not one for a server, so clients will refuse it"
    if not extension(certificate, x509.SubjectAlternativeName):
        yield (
            "has no subject alternative name (SAN), so clients that check the host name will refuse it unless they "
            "pin it; reissue it with one, as 'securebroker certs init --host NAME --force' "
            "or keytool's -ext SAN=dns:NAME does"
        )
