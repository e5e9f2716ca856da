"""Requests to the broker's control channel."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError, Rejected
from ..records import Record
from .sync_client import Client

RESPONSE_TOPIC = "$CONTROL/response"
PATIENCE_S = 30.0


class Administrator:
    def __init__(self, client: Client, patience_s: float = PATIENCE_S) -> None:
        """`client` is connected."""
        self._client, self._patience_s = client, patience_s
        self._responses = client.subscribe(RESPONSE_TOPIC, qos=0)

    def ask(self, name: str, **arguments: object) -> dict[str, Any]:
        """Raises Rejected for somebody who may not administer, and ConfigError for bad arguments."""
        token = secrets.token_bytes(8)
        given = {key: value for key, value in arguments.items() if value is not None}
        self._client.publish(f"$CONTROL/{name}", given, response_topic=RESPONSE_TOPIC, correlation_data=token)
        while (message := self._responses.get(self._patience_s)).correlation_data != token:
            continue  # it answers a request that was given up
        response: dict[str, Any] = json.loads(message.payload)
        if not response["ok"]:
            raise (
                Rejected(response["error"], response["code"]) if "code" in response else ConfigError(response["error"])
            )
        return response

    def letter_pages(self, verb: str, **selection: object) -> Iterator[dict[str, Any]]:
        """The response for each page of dead letters. Those that come meanwhile are left out, or it might not end."""
        end = "before" if selection.get("newest_first") else "after"
        while True:
            yield (page := self.ask(f"dead-letters/{verb}", **selection))
            if page["reached"] is None:
                return
            selection.setdefault("before", page["newest"] + 1)
            selection[end] = page["reached"]

    def rows(self, name: str, key: str, **selection: object) -> Iterator[Record]:
        """What is under `key` in every page of a listing."""
        after = None
        while True:
            page = self.ask(name, **selection, after=after)
            yield from page[key]
            if (after := page["reached"]) is None:
                return

    def queues(self, **selection: object) -> Iterator[Record]:
        return self.rows("queues/list", "queues", **selection)

    def retained(self) -> Iterator[Record]:
        return self.rows("retained/list", "messages")
