"""Who a client is."""

ANONYMOUS = "anonymous"
"""The identity of a client that proved none. No certificate or login can have it."""
