"""The web console: a page on loopback, served by a process that is an ordinary client of the broker."""

from .web import serve

__all__ = ["serve"]
