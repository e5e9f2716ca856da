"""The client, for asyncio. It checks what it is asked, and leaves the rest to its session."""

import secrets
from collections.abc import Mapping
from typing import Literal, Self

from ..errors import ConfigError, ConnectionFailed
from ..logs import quoted
from ..mqtt import packets as mqtt
from ..mqtt.encode import encode
from ..mqtt.properties import NO_PROPERTIES, Properties
from ..topics import filter_problem
from .endpoint import File, make_endpoint
from .inbox import RECEIVE_MAXIMUM
from .message import Will, check_qos, check_topic, to_bytes
from .session import Session
from .subscription import AsyncSubscription

Retained = Literal["new", "always", "never"]
_RETAIN_HANDLING = {"always": 0, "new": 1, "never": 2}


class AsyncClient:
    """A connection to a broker that mends itself, in force inside `async with`.

    `url` is mqtts://HOST:PORT for TLS, or mqtt://HOST:PORT. `ca` is the CA that signed the broker's certificate
    (by default the system's), `cert` this client's certificate, and `key` its key (by default inside it, or in
    the .key file beside it).

    `session` names a durable session: the broker keeps its subscriptions and messages while the client is away,
    for `session_expiry` seconds or else as long as it allows.

    `timeout` is how many seconds a request waits for its answer unless it says otherwise. None is for ever.
    """

    def __init__(
        self,
        url: str,
        *,
        ca: File | None = None,
        cert: File | None = None,
        key: File | None = None,
        session: str | None = None,
        session_expiry: int | None = None,
        will: Will | None = None,
        keep_alive: int = 60,
        timeout: float | None = 30.0,
    ) -> None:
        if session == "":
            raise ConfigError("a session needs a name; for no session, leave it out")
        if session_expiry is not None and (session is None or session_expiry <= 0):
            raise ConfigError("session_expiry must be a positive number of seconds, and needs a session")
        self._endpoint = make_endpoint(url, ca, cert, key)
        self._timeout = timeout
        self._session: Session | None = None
        expiry = None if session is None else session_expiry or mqtt.NEVER_EXPIRES
        self._connect = mqtt.Connect(
            mqtt.V5,
            client_id=session or f"sb{secrets.token_hex(10)}",
            clean_start=session is None,
            keep_alive=keep_alive,
            will=_will(will) if will else None,
            properties=Properties(session_expiry=expiry, receive_maximum=RECEIVE_MAXIMUM),
        )
        _check_encodable(self._connect)

    @property
    def connected(self) -> bool:
        """False before `connect`, after `close`, and while reconnecting."""
        return self._session is not None and self._session.connection is not None

    @property
    def session_present(self) -> bool:
        """Whether the broker still had this client's session when it last connected."""
        return self._session is not None and self._session.present

    async def connect(self) -> None:
        """Raises ConnectionFailed, or Rejected. Once it has succeeded, passing faults are retried for ever."""
        if self._session is not None:
            raise RuntimeError("this client is already connected")
        self._session = Session(self._endpoint, self._connect)
        try:
            await self._session.open(self._timeout)
        except BaseException:
            self._session = None
            raise

    async def close(self) -> None:
        """Disconnects, and ends the loops over its subscriptions. A durable session stays with the broker."""
        session, self._session = self._session, None
        if session:
            await session.close()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def publish(
        self,
        topic: str,
        payload: object = b"",
        *,
        qos: int = 1,
        retain: bool = False,
        expiry: int | None = None,
        properties: Mapping[str, str] | None = None,
        content_type: str | None = None,
        response_topic: str | None = None,
        correlation_data: bytes | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends bytes and str as they are, and anything else as JSON.

        At QoS 1 and 2 it returns when the broker has accepted the message, and raises Rejected if it does not.
        `expiry` is the seconds for which the message is worth delivering; `properties` are user properties.
        """
        check_topic(topic)
        check_qos(qos)
        extras = Properties(
            message_expiry=expiry,
            user=tuple(properties.items()) if properties else (),
            content_type=content_type,
            response_topic=response_topic,
            correlation_data=correlation_data,
        )
        packet = mqtt.Publish(topic, to_bytes(payload), qos, bool(retain))
        if extras != NO_PROPERTIES:
            packet.properties = extras
            if response_topic is not None:
                check_topic(response_topic)
        _check_encodable(packet)
        await self._open_session().publish(packet, self._patience(timeout))

    async def subscribe(
        self, filter: str, *, qos: int = 1, retained: Retained = "new", timeout: float | None = None
    ) -> AsyncSubscription:
        """Returns when the subscription is in force.

        Retained messages come first if it is "new" to the session, or "always", or "never".
        """
        _check_filter(filter)
        check_qos(qos)
        if retained not in _RETAIN_HANDLING:
            raise ConfigError(f"retained must be 'new', 'always' or 'never', not {retained!r}")
        wanted = mqtt.Request(filter, qos, retain_handling=_RETAIN_HANDLING[retained])
        return AsyncSubscription(await self._open_session().subscribe(wanted, self._patience(timeout)))

    async def unsubscribe(self, filter: str, *, timeout: float | None = None) -> None:
        """Ends a subscription, durable or not, and discards its unread messages."""
        _check_filter(filter)
        await self._open_session().unsubscribe(filter, self._patience(timeout))

    def _patience(self, timeout: float | None) -> float | None:
        return self._timeout if timeout is None else timeout

    def _open_session(self) -> Session:
        if self._session is None:
            raise not_connected()
        return self._session


def not_connected() -> ConnectionFailed:
    return ConnectionFailed("the client is not connected; use it in a with block, or call connect()")


def _will(will: Will) -> mqtt.Will:
    check_topic(will.topic)
    check_qos(will.qos)
    properties = Properties(will_delay=will.delay or None)
    return mqtt.Will(will.topic, to_bytes(will.payload), will.qos, bool(will.retain), properties)


def _check_filter(topic_filter: str) -> None:
    if problem := filter_problem(topic_filter):
        raise ConfigError(f"{quoted(topic_filter)} is not a topic filter: {problem}")


def _check_encodable(packet: mqtt.Packet) -> None:
    """Lets the caller hear of a bad value now, as the packet may be sent much later and from elsewhere."""
    try:
        encode(packet, mqtt.V5)
    except (ValueError, OverflowError, TypeError, AttributeError) as error:
        advice = "times are whole seconds, names and properties are str, and correlation data is bytes"
        raise ConfigError(f"cannot send this {mqtt.name_of(type(packet))} ({error}); {advice}") from None
