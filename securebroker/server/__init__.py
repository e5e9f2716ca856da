"""Sockets, TLS and the wire protocol around the core, and the Broker that runs them."""

from .broker import Broker

__all__ = ["Broker"]
