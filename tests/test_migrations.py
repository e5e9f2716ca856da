"""Stores that released versions wrote. fixtures/README.md says what each holds."""

import gzip
import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pytest
from support.programs import ROOT
from support.queues import rules

from securebroker import StoreError
from securebroker.mqtt import packets as mqtt
from securebroker.store import migrations

PAYLOADS = [b"%d" % n for n in range(11)]


@pytest.fixture(autouse=True)
def format_1(own_folder):
    Path("data").mkdir()
    Path("data/broker.db").write_bytes(gzip.decompress((ROOT / "tests/fixtures/stores/format-1.db.gz").read_bytes()))


def shape(db):
    names = db.execute("SELECT type, name FROM sqlite_master ORDER BY name").fetchall()
    return [(kind, name, db.execute(f"PRAGMA table_info({name})").fetchall()) for kind, name in names]


def test_format_1_opens_whole(start, connect, admin_of, queue_of):
    broker = start(rules(max_queued=11, overflow="reject"))
    assert [(q["backlog"], q["bytes"]) for q in (queue_of(broker, n) for n in ("away", "half", "done"))] == [
        (11, 45),
        (11, 45),
        (0, 0),
    ]
    publisher = connect(broker, "publisher", durable=True)
    publisher.send(mqtt.Publish("t/1", b"10", 2, False, 500, dup=True))
    assert publisher.expect(mqtt.PubRec).code == 0
    assert publisher.publish("t/1").code == 0x97
    away, half = connect(broker, "away", durable=True), connect(broker, "half", durable=True, receive_maximum=1)
    assert away.payloads(11) == PAYLOADS
    first = half.receive()
    assert (first.qos, first.dup, first.properties.subscription_ids) == (2, True, (7,))
    assert [first.payload, *half.payloads(10)] == PAYLOADS
    publisher.publish("live", b"live")
    assert away.payloads(1) == [b"live"]
    away.subscribe("state")
    assert away.payloads(1) == [b"on"]
    assert [letter["payload"] for letter in admin_of(broker).ask("dead-letters/list")["letters"]] == ["bad"]


def test_migrated_store_is_like_a_new_one(broker):
    broker.stop()
    with closing(sqlite3.connect("data/broker.db")) as migrated, closing(sqlite3.connect(":memory:")) as new:
        new.executescript(files("securebroker.store").joinpath("schema.sql").read_text())
        assert shape(migrated) == shape(new)
        assert migrated.execute("PRAGMA user_version").fetchone() == (migrations.FORMAT_VERSION,)


def test_migration_that_is_cut_short_leaves_the_old_format(start, connect, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(migrations, "offset_at", lambda db, *_: db.execute("SELECT nothing"))
        start()
    assert connect(start(), "away", durable=True).payloads(11) == PAYLOADS
