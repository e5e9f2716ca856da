"""The certificates of one command. Nothing is written until all of them have been made."""

import os
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ...errors import ConfigError
from .folder import OWNER_ONLY, File, Folder
from .keys import PrivateKey, key_pem
from .ledger import Ledger
from .names import BROKER, CA
from .p12 import bundle
from .reports import Issued
from .signer import Signer

APPLE_MAX_SPAN = timedelta(days=825)


class Batch:
    """To be used with the folder locked."""

    def __init__(self, folder: Folder, signer: Signer) -> None:
        self.signer = signer
        self.ledger = Ledger(folder, signer.ca)
        self.files: list[File] = []
        self._folder = folder
        self._reports: list[Issued] = []

    @classmethod
    def open(cls, folder: Folder, *, may_have_expired: bool = False) -> "Batch":
        ca = folder.certificate(CA)
        key = folder.private_key(CA, ca, if_missing="issuing, renewing and revoking need it")
        if ca.not_valid_after_utc < datetime.now(UTC) and not may_have_expired:
            raise ConfigError(f"the CA in {folder.path.absolute()} has expired; run 'securebroker certs renew ca'")
        return cls(folder, Signer(ca, key))

    def add(
        self,
        name: str,
        what: str,
        certificate: x509.Certificate,
        key: PrivateKey | None = None,
        p12_password: str | None = None,
    ) -> None:
        folder, key_path, p12_path = self._folder, None, None
        if key:
            self.files.append(File(key_path := folder.key(name), key_pem(key), OWNER_ONLY))
        self.files.append(File(folder.pem(name), certificate.public_bytes(Encoding.PEM)))
        if key and p12_password is not None:
            data = bundle(name, key, certificate, self.signer.ca, p12_password)
            self.files.append(File(p12_path := folder.p12(name), data, OWNER_ONLY))
        warnings = self._note(name, certificate, has_new_p12=bool(p12_path))
        expires = certificate.not_valid_after_utc
        self._reports.append(Issued(what, expires, folder.pem(name), key_path, p12_path, warnings=warnings))

    def add_renewed(self, name: str, certificate: x509.Certificate) -> None:
        self.files.append(file := self._folder.renewed(name, certificate))
        warnings, expires = self._note(name, certificate), certificate.not_valid_after_utc
        self._reports.append(Issued(title(name), expires, file.path, verb="Renewed", warnings=warnings))

    def commit(self) -> list[Issued]:
        self._folder.write([self.ledger.file(), *self.files])  # the ledger first: what it lacks may escape revocation
        return self._reports

    def _note(self, name: str, certificate: x509.Certificate, *, has_new_p12: bool = False) -> tuple[str, ...]:
        """Enters it in the ledger, and gives any warnings."""
        if name == CA:
            return ()
        self.ledger.record(name, certificate)
        warnings, expires = [], certificate.not_valid_after_utc
        if expires == self.signer.ca.not_valid_after_utc:
            warnings.append("no certificate outlasts its CA; 'securebroker certs renew ca' extends that")
        if name == BROKER and expires - certificate.not_valid_before_utc > APPLE_MAX_SPAN:
            warnings.append("Apple's systems refuse a broker's certificate that lasts over 824 days")
        if not has_new_p12 and os.path.lexists(path := self._folder.p12(name)):
            warnings.append(f"{path} holds the earlier certificate; see 'securebroker certs export {name} --force'")
        return tuple(warnings)


def title(name: str) -> str:
    return {CA: "the certificate authority", BROKER: "the broker's certificate"}.get(
        name, f'the client certificate for "{name}"'
    )
