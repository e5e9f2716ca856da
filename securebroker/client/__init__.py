"""The SDK. It speaks plain MQTT 5, so it works with other brokers too."""

from .async_client import AsyncClient
from .message import Message, Will
from .subscription import AsyncSubscription
from .sync_client import Client, Subscription

__all__ = ["AsyncClient", "AsyncSubscription", "Client", "Message", "Subscription", "Will"]
