"""Takes requests from administrators, and answers them one at a time."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from ...core.dispatcher import ACCEPTED
from ...core.hub import Hub
from ...core.routes import Verdict
from ...errors import ConfigError, StoreError, did_you_mean
from ...logs import log, printable, quoted
from ...message import Envelope
from ...mqtt.properties import Properties, decode_forwarded, encode_forwarded
from ...mqtt.reasons import Reason
from ...security.identity import ANONYMOUS

MAX_WAITING = 64  # requests that await their turn; further ones are refused
MAX_REQUEST_BYTES = 256 * 1024  # a larger one is refused

_PREFIX = "$CONTROL/"


class Operation(NamedTuple):
    arguments: type[msgspec.Struct]
    run: Callable[[Any, str], Awaitable[dict[str, Any]]]
    """Takes the arguments and the administrator's identity. ConfigError becomes the response's `error`."""


class Desk:
    def __init__(self, hub: Hub, admins: Collection[str], operations: Mapping[str, Operation]) -> None:
        self._hub = hub
        self._admins = admins
        self._operations = operations
        self._waiting: asyncio.Queue[Envelope] = asyncio.Queue(MAX_WAITING)

    def accept(self, request: Envelope) -> Verdict:
        if request.sender not in self._admins:
            advice = "use the certificate of 'admin', or of an identity that the broker names with --admin"
            if request.sender == ANONYMOUS:
                advice = "without a certificate, that takes a broker whose only listener is a loopback TCPListener"
            return Verdict(Reason.NOT_AUTHORIZED, f"{quoted(request.sender)} may not administer; {advice}")
        if len(request.payload) > MAX_REQUEST_BYTES:
            return Verdict(Reason.PAYLOAD_FORMAT_INVALID, f"a request can be {MAX_REQUEST_BYTES} bytes long")
        if self._waiting.full():
            return Verdict(Reason.QUOTA_EXCEEDED, f"{MAX_WAITING} requests are waiting; try again later")
        self._waiting.put_nowait(request)
        return ACCEPTED

    async def run(self) -> None:
        while True:
            request = await self._waiting.get()
            try:
                response = {"ok": True, **await self._perform(request)}
            except ConfigError as error:
                response = {"ok": False, "error": str(error)}
            except StoreError:
                raise
            except Exception as bug:  # no request is worth the connections of every client
                log.exception("the request %s failed", quoted(request.topic))
                response = {"ok": False, "error": f"an internal error: {bug!r}"}
            await self._hub.journal.completed()  # what the response reports is on disk by then
            # Unlike msgspec, json can write a file's name that is not Unicode.
            self._respond(request, json.dumps(response, default=msgspec.to_builtins).encode())

    async def _perform(self, request: Envelope) -> dict[str, Any]:
        name = request.topic.removeprefix(_PREFIX)
        if (operation := self._operations.get(name)) is None:
            raise ConfigError(f"unknown request {quoted(name)}; {did_you_mean(name[:200], self._operations)}")
        try:
            arguments = msgspec.json.decode(request.payload or b"{}", type=operation.arguments)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ConfigError(f"bad arguments for {quoted(name)}: {printable(str(error))}") from None
        return await operation.run(arguments, request.sender)

    def _respond(self, request: Envelope, payload: bytes) -> None:
        """To the requester alone, whoever else subscribes to the topic: a response can hold anybody's messages."""
        asked = decode_forwarded(request.properties)
        properties = Properties(content_type="application/json", correlation_data=asked.correlation_data)
        topic = asked.response_topic or f"{request.topic[:1000]}/response"
        response = Envelope(topic, payload, 0, False, "", "", self._hub.clock(), encode_forwarded(properties))
        if session := self._hub.sessions.find(request.sender, request.client_id):
            session.whisper(response)
