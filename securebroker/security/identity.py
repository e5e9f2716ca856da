"""Who a client is."""

from collections.abc import Mapping
from typing import Any

ANONYMOUS = "anonymous"
"""The identity of a client that proved none. No certificate can have it."""


def identity_of(certificate: Mapping[str, Any]) -> str | None:
    """The CN, else the first DNS or URI SAN, of a certificate as `getpeercert` gives it."""
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    names += [value for kind, value in certificate.get("subjectAltName", ()) if kind in ("DNS", "URI")]
    identity: str | None = next(filter(None, names), None)
    return None if identity == ANONYMOUS else identity
