"""The state of every certificate in the folder or the ledger. Needs no key."""

from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from ..pem import extension
from .folder import Folder
from .keys import describe
from .ledger import Ledger
from .names import BROKER, CA
from .revocations import Revocations

_NEEDS_NO_RENEWAL = ("revoked", "replaced")


@dataclass(frozen=True)
class Row:
    name: str
    kind: str | None
    key_type: str | None
    serial: str | None
    expires: datetime | None
    state: str
    file: str | None


@dataclass(frozen=True)
class Listing:
    rows: list[Row]
    warnings: list[str]


def survey(folder: Folder, expiring_s: int | None) -> Listing:
    ca, now = folder.certificate(CA), datetime.now(UTC)
    ledger = Ledger(folder, ca)
    revocations = Revocations(folder, ca, ledger)
    rows = [*_in_files(folder, ledger, ca, now), *_in_ledger_only(ledger, now)]
    rows.sort(key=lambda row: (row.name != CA, row.name != BROKER, row.name))
    if expiring_s is not None:
        rows = [row for row in rows if _is_due(row, now, expiring_s)]
    warnings = [
        f"{folder.crl.absolute()} lacks a revoked certificate, so the broker admits it; "
        f"run 'securebroker certs revoke {entry.name}', which restores all entries"
        for entry in revocations.unlisted()[:1]
    ]
    return Listing(rows, warnings)


def _in_files(folder: Folder, ledger: Ledger, ca: x509.Certificate, now: datetime) -> list[Row]:
    rows = []
    for name, certificate in ledger.files.items():
        path = str(folder.pem(name))
        if certificate is None:
            rows.append(Row(name, None, None, None, None, "damaged", path))
            continue
        entry = ledger.entry_of(certificate)
        state = _by_date(certificate, now) or ("valid" if entry or certificate == ca else "foreign")
        rows.append(_row(name, certificate, "revoked" if entry and entry.revoked else state, path))
    return rows


def _in_ledger_only(ledger: Ledger, now: datetime) -> list[Row]:
    rows, filed = [], set(ledger.files.values())
    for entry in reversed(ledger.entries):
        is_current = ledger.files.get(entry.name) is None and entry is ledger.latest(entry.name)
        if entry.certificate not in filed and (is_current or entry.certificate.not_valid_after_utc >= now):
            state = (_by_date(entry.certificate, now) or "valid") if is_current else "replaced"
            rows.append(_row(entry.name, entry.certificate, "revoked" if entry.revoked else state, None))
    return rows


def _by_date(certificate: x509.Certificate, now: datetime) -> str | None:
    if now > certificate.not_valid_after_utc:
        return "expired"
    return "future" if now < certificate.not_valid_before_utc else None


def _is_due(row: Row, now: datetime, within_s: int) -> bool:
    if row.state in _NEEDS_NO_RENEWAL:
        return False
    return row.expires is None or (row.expires - now).total_seconds() <= within_s


def _row(name: str, certificate: x509.Certificate, state: str, path: str | None) -> Row:
    basics, purposes = extension(certificate, x509.BasicConstraints), extension(certificate, x509.ExtendedKeyUsage)
    if name == CA or (basics and basics.ca):
        kind = CA
    else:
        kind = BROKER if name == BROKER or list(purposes or ()) == [ExtendedKeyUsageOID.SERVER_AUTH] else "client"
    serial = f"{certificate.serial_number:X}"
    serial = "0" * (len(serial) % 2) + serial  # as OpenSSL prints it
    return Row(name, kind, describe(certificate.public_key()), serial, certificate.not_valid_after_utc, state, path)
