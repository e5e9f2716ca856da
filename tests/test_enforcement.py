"""Constraints hold on every way in."""

from pathlib import Path

import pytest

from securebroker.mqtt import packets as mqtt
from securebroker.mqtt.packets import V311

RULES = "t\n{\n    max=125\n}"
REASON = "<constraints>:3 t: max=125, got 300"
JAVA = Path(__file__).parent / "fixtures/java"
FOUR_BLOCKS = """\
topic1
{
    length=5
    length=6
}
topic2
{
    class=java.lang.String
}
topic3
{
    class=java.lang.Integer
}
topic4
{
    length=2
}
"""


@pytest.fixture
def broker(start):
    return start(RULES)


@pytest.fixture
def subscriber(broker, connect):
    client = connect(broker, "s", durable=True)
    client.subscribe("t")
    return client


@pytest.mark.parametrize("qos", [0, 1, 2])
@pytest.mark.parametrize("retain", [False, True])
def test_invalid_message_reaches_nobody_and_is_recorded(broker, connect, subscriber, caplog, version, qos, retain):
    publisher = connect(broker, "p", version)
    answer = publisher.publish("t", b"300", qos, retain)
    if qos:
        assert (answer.code, answer.properties.reason_string) == ((0, None) if version == V311 else (0x99, REASON))
    publisher.publish("t", b"20", qos)
    assert subscriber.payloads(1) == [b"20"]
    subscriber.subscribe("t")
    subscriber.assert_quiet()
    assert f"refused a message to 't' from 'p' ('anonymous'): {REASON}" in caplog.text


def test_alias_is_no_way_around(broker, connect):
    publisher = connect(broker)
    publisher.publish("t", b"1", topic_alias=1)
    assert publisher.publish("", b"300", topic_alias=1).code == 0x99


@pytest.mark.parametrize("wish", [{"request_problem_info": 0}, {"maximum_packet_size": 30}])
def test_reason_is_left_out_when_unwanted_or_too_large(broker, connect, wish):
    assert connect(broker, "p", **wish).publish("t", b"300") == mqtt.PubAck(1, 0x99)


def test_invalid_will_refuses_mqtt_5_and_is_never_published_for_3(broker, connect, dial, subscriber, caplog):
    will = mqtt.Will("t", b"300", 1)
    connack = dial(broker).connect("s", will=will).connack
    assert (connack.code, connack.properties.reason_string) == (0x99, f"the will is refused: {REASON}")
    connect(broker, "old", V311, will=will).vanish()
    subscriber.assert_quiet()
    assert "refused a will to 't' from 'old'" in caplog.text


def test_empty_message_passes_only_when_it_clears_something(broker, connect):
    publisher = connect(broker)
    assert publisher.publish("t", b"", retain=True).code == 0x99
    publisher.publish("t", b"1", retain=True)
    assert publisher.publish("t", b"").code == 0x99
    assert publisher.publish("t", b"", retain=True).code == 0x10


def test_tighter_rules_apply_to_retained_messages_and_wills_but_not_to_backlogs(clock, start, connect):
    broker = start()
    away = connect(broker, "away", durable=True)
    away.subscribe("t")
    away.disconnect()
    will = mqtt.Will("t", b"400", 1, properties=mqtt.Properties(will_delay=10))
    publisher = connect(broker, "p", durable=True, will=will)
    publisher.publish("t", b"300", retain=True)
    publisher.vanish()
    broker.stop()
    clock.advance(20)
    back = connect(start(RULES), "away", durable=True)
    assert back.payloads(1) == [b"300"]
    back.subscribe("t")
    back.assert_quiet()


def test_file_of_four_blocks_loads_with_a_warning_and_is_enforced(launch, connect):
    Path("constraints.ini").write_text(FOUR_BLOCKS)
    broker = launch()
    assert "constraints.ini:3: topic1 can never pass: length=5 contradicts length=6" in broker.log
    subscriber, publisher = connect(broker), connect(broker)
    subscriber.subscribe("#")
    string, integer = (JAVA / "string-short.ser").read_bytes(), (JAVA / "integer.ser").read_bytes()
    attempts = [
        (f"topic{n}", payload) for n in (1, 2, 3, 4) for payload in (b"12345", b"123456", string, integer, b"12")
    ]
    accepted = [attempt for attempt in attempts if publisher.publish(*attempt).code == 0]
    assert accepted == [("topic2", string), ("topic3", integer), ("topic4", b"12")]
    assert subscriber.payloads(3) == [string, integer, b"12"]
    subscriber.assert_quiet()
