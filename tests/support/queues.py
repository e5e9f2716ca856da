import sqlite3
from contextlib import closing

from securebroker.mqtt import packets as mqtt


def rules(topic_filter="#", **settings):
    return f"[{topic_filter}] {{\n" + "".join(f"{name}={value}\n" for name, value in settings.items()) + "}\n"


def numbers(*bounds):
    """Payloads that count 10 bytes each with a topic of one character."""
    return [b"%9d" % n for n in range(*bounds)]


def pipeline(client, payloads, topic="t", qos=1):
    """Sends them all, and waits for no answer."""
    client.send(*(mqtt.Publish(topic, payload, qos, False, client.next_id() if qos else 0) for payload in payloads))


def codes(client, count):
    return [client.expect(mqtt.PubAck).code for _ in range(count)]


def stored_bytes():
    """Of the backlogs in a stopped broker's store."""
    with closing(sqlite3.connect("data/broker.db")) as db:
        return db.execute("SELECT total(length(messages)) FROM chunk").fetchone()[0]
