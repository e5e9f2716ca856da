"""Tells the protocol of a new connection from its first two bytes, and hands it to that adapter."""

import asyncio
from codecs import BOM_UTF8

from . import adapter
from .adapter import House
from .brake import Tally
from .channel import Channel
from .doorway import Adapter
from .json_adapter import JsonAdapter
from .json_wire import Frames, Lines
from .mqtt_adapter import MqttAdapter
from .mqtt_connect import max_packet_bytes

_MQTT_CONNECT = 0x10


class Greeter:
    def __init__(self, channel: Channel, house: House) -> None:
        self._channel = channel
        self._house = house
        self._start = b""
        self._timer = asyncio.get_running_loop().call_later(adapter.CONNECT_TIMEOUT_S, self._hand_over)

    def receive(self, data: bytes) -> Tally:
        self._start += data
        if len(self._start) < 2 and self._start != bytes([_MQTT_CONNECT]):
            return Tally()
        return self._hand_over().receive(self._start)

    def _hand_over(self) -> Adapter:
        self._timer.cancel()
        self._channel.adapter = self._choose(self._start[:2])
        return self._channel.adapter

    def _choose(self, start: bytes) -> Adapter:
        """The order matters: a frame's length can look like the first byte of any of the others."""
        channel, house = self._channel, self._house
        if start[1:] == b"{" and 0 < start[0] < 0x80 and start[0] != _MQTT_CONNECT:
            return JsonAdapter(channel, house, Frames())
        if start.startswith((b"{", BOM_UTF8[:2])):
            return JsonAdapter(channel, house, Lines(max_packet_bytes(house.limits)))
        if start == b"GE":
            from .websocket import WebSocket

            return WebSocket(channel, house)
        return MqttAdapter(channel, house)  # which also says what is wrong with anything else

    def drained(self) -> None:
        pass

    def hung_up(self) -> None:
        self._timer.cancel()
        self._channel.close()

    shut_down = hung_up

    def expel(self, cause: str) -> None:
        """It is told when it says CONNECT."""
