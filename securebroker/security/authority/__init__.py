"""A small certificate authority in a folder: NAME.pem and NAME.key for the CA, the broker and each client."""

from .authority import Authority
from .listing import Listing, Row
from .p12 import random_password
from .reports import Issued

__all__ = ["Authority", "Issued", "Listing", "Row", "random_password"]
