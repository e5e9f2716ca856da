"""The console's connection for requests and publishes."""

import asyncio
from typing import Self

from msgspec import Struct

from ..client import AsyncClient
from ..client.discovery import Route
from ..errors import ConnectionFailed, SecureBrokerError
from .calls import Answer, Call, Nothing

PATIENCE_S = 10.0
RETRY_S = 2.0  # between attempts after a fault that the client takes for lasting, such as a revoked certificate


class Publish(Struct):
    topic: str
    text: str
    retain: bool = False


class Link:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.identity, self.is_admin = "", False
        self._client = route.async_client(timeout=PATIENCE_S)
        self._problem = ""
        self.calls = {
            "who": Call(Nothing, self._who),
            "publish": Call(Publish, self._publish),
        }

    async def __aenter__(self) -> Self:
        await self._client.connect()
        try:
            await self._who()
        except BaseException:
            await self._client.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def run(self) -> None:
        """Nothing here outlasts a connection, so starting afresh is safe, and it tells what the matter is."""
        while True:
            await asyncio.sleep(RETRY_S)
            if not self._client.connected:
                await self._client.close()
                try:
                    await self._client.connect()
                    self._problem = ""
                except SecureBrokerError as error:
                    self._problem = str(error)

    @property
    def client(self) -> AsyncClient:
        """Raises ConnectionFailed rather than have the page wait."""
        if not self._client.connected:
            raise ConnectionFailed(self._problem or f"the connection to {self.route.url} is down")
        return self._client

    async def ask(self, name: str, **arguments: object) -> Answer:
        return await self.client._ask(name, **arguments)

    async def _who(self, _: Nothing | None = None) -> Answer:
        answer = await self.ask("access/check")
        self.identity, self.is_admin = answer["identity"], answer["admin"]
        return {"identity": self.identity, "admin": self.is_admin, "url": self.route.url}

    async def _publish(self, wish: Publish) -> Answer:
        await self.client.publish(wish.topic, wish.text, retain=wish.retain)
        return {}
