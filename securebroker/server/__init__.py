"""Sockets, TLS and the wire protocol around the core, and the Broker that runs them."""

from .broker import Broker
from .listeners import Listener, SSLListener, TCPListener

__all__ = ["Broker", "Listener", "SSLListener", "TCPListener"]
