"""Refused messages are kept within bounds, and can be listed, replayed and purged."""

import json
from pathlib import Path

import pytest
from support.programs import SECUREBROKER
from support.waiting import wait_until

from securebroker.core import dead_letters
from securebroker.mqtt import packets as mqtt
from securebroker.mqtt.packets import V311
from securebroker.server import brake

RULES = "[#] { max=125 }"
FILE = Path("constraints.ini")


def letters(admin, **selection):
    return [letter for page in admin.letter_pages("list", **selection) for letter in page["letters"]]


def payloads(admin, **selection):
    return [letter["payload"] for letter in letters(admin, **selection)]


def totals(admin):
    return admin.ask("dead-letters/list")["totals"]


def flood(client, topic, values):
    client.send(*(mqtt.Publish(topic, str(value).encode()) for value in values))
    client.assert_quiet()


@pytest.fixture
def process(launch):
    FILE.write_text(RULES)
    return launch()


@pytest.fixture
def command(process, cli):
    return lambda *arguments: cli("dead-letters", *arguments, "--url", process.url)


def test_old_client_is_acknowledged_either_way_and_its_bad_message_is_recorded(clock, start, connect, admin_of):
    broker = start(RULES)
    subscriber, publisher = connect(broker), connect(broker, "old", V311)
    subscriber.subscribe("t")
    assert [publisher.publish("t", payload) for payload in (b"300", b"20")] == [mqtt.PubAck(1), mqtt.PubAck(2)]
    assert subscriber.payloads(1) == [b"20"]
    assert letters(admin_of(broker)) == [
        {
            **{"id": 1, "kind": "refused", "time": "2027-01-15T08:00:00.000Z", "identity": "anonymous"},
            **{"client_id": "old", "topic": "t", "payload": "300", "payload_bytes": 3, "qos": 1, "retain": False},
            **{"properties": {}, "code": 0x99, "reason": "<constraints>:1 #: max=125, got 300"},
        }
    ]


def test_acknowledged_letter_survives_a_crash_and_ids_are_never_reused(process, launch, connect, admin_of):
    connect(process, "old", V311).publish("t", b"300")
    process.kill()
    admin = admin_of(again := launch())
    assert payloads(admin) == ["300"]
    admin.ask("dead-letters/purge")
    connect(again).publish("t", b"400")
    assert [letter["id"] for letter in letters(admin)] == [2]


def test_flood_keeps_only_the_newest_and_counts_the_rest(start, connect, admin_of):
    broker = start(f"{RULES}\nw {{\nmode=warn\nmin=0\n}}", "--max-dead-letters 1200")
    publisher, admin = connect(broker), admin_of(broker)
    publisher.publish("w", b"-1")
    flood(publisher, "t", range(1000, 6000))
    assert payloads(admin, kind="refused") == [str(value) for value in range(4800, 6000)]
    assert payloads(admin, newest_first=True)[::-1] == ["-1", *map(str, range(4800, 6000))]
    assert totals(admin)["refused"]["dropped"] == 3800
    broker.stop()
    admin = admin_of(start(RULES, "--max-dead-letters 2"))
    wait_until(lambda: payloads(admin) == ["-1", "5998", "5999"])


def test_bytes_are_bounded_and_a_payload_beyond_the_bound_is_cut(start, connect, admin_of):
    broker = start(RULES, "--max-dead-letter-bytes 10KiB")
    publisher, admin = connect(broker), admin_of(broker)
    for letter in b"abcde":
        publisher.publish("t", bytes([letter]) * 4000)
    publisher.publish("t", b"z" * 20_000)
    assert payloads(admin) == ["d" * 4000, "e" * 4000, "z" * 1024]
    assert totals(admin)["refused"]["bytes"] <= 10 * 1024
    assert admin.ask("dead-letters/replay")["kept"][-1]["reason"] == "only the start of its payload was kept"


def test_letters_that_wait_for_the_disk_are_bounded(start, connect, admin_of, held_disk, monkeypatch):
    monkeypatch.setattr(dead_letters, "MAX_UNWRITTEN_BYTES", 10_000)
    broker = start(RULES)
    publisher, subscriber, admin = connect(broker), connect(broker), admin_of(broker)
    subscriber.subscribe("t", qos=0)
    subscriber.assert_quiet()
    with held_disk():
        publisher.send(*[mqtt.Publish("t", b"300")] * 1000, mqtt.Publish("t", b"1"))
        subscriber.receive()
    kept = len(letters(admin))
    assert (kept < 200, totals(admin)["refused"]["dropped"]) == (True, 1000 - kept)


def test_flooders_together_get_a_share_of_the_time_and_a_stray_refusal_costs_nothing():
    shared = brake.Brake()
    assert shared.pause_after(0, 0.00005) == 0
    assert [shared.pause_after(at, at + 0.01) for at in (1, 1.01)] == pytest.approx([0.09, 0.18])
    assert shared.pause_after(2, 3) == brake.MAX_PAUSE_S


def test_only_a_connection_that_sends_mostly_refused_messages_is_slowed(start, connect, monkeypatch):
    pauses = []
    monkeypatch.setattr(brake.Brake, "pause_after", lambda *_: pauses.append(0.01) or 0.01)
    publisher = connect(start(RULES))
    flood(publisher, "t", [1, 300] * 20)
    assert not pauses
    flood(publisher, "t", [1, 300, 300, 300, 300] * 20)
    assert pauses
    assert publisher.publish("t", b"1").code == 0x10


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"topic": "a/+"}, ["200", "300"]),
        ({"reason": "got 4"}, ["400"]),
        ({"within_s": 30}, ["300", "400"]),
        ({"ids": [1, 3, 9]}, ["200", "400"]),
        ({"identity": "anonymous", "topic": "b"}, ["400"]),
        ({"identity": "other"}, []),
        ({"kind": "warned"}, []),
    ],
)
def test_selection_is_the_same_for_listing_and_purging(clock, start, connect, admin_of, selection, expected):
    broker = start(RULES)
    publisher, admin = connect(broker), admin_of(broker)
    for topic, payload in (("a/1", b"200"), ("a/2", b"300"), ("b", b"400")):
        clock.advance(20)
        publisher.publish(topic, payload)
    assert payloads(admin, **selection) == expected
    assert admin.ask("dead-letters/purge", **selection)["purged"] == len(expected)
    assert sorted(payloads(admin) + expected) == ["200", "300", "400"]


def test_replay_goes_through_the_current_rules_once_and_in_order(process, launch, connect, admin_of, command):
    away = connect(process, "away", durable=True)
    away.subscribe("t")
    away.disconnect()
    publisher = connect(process)
    publisher.publish("t", b"999")
    publisher.publish("t", b"126", user=(("unit", "C"),))
    flood(publisher, "t", range(127, 900))
    FILE.write_text("[#] { max=900 }")
    admin_of(process).ask("reload")
    assert command("replay", "--all", "--dry-run").stdout.endswith("would replay 774, keep 1\n")
    done = command("replay", "--all")
    assert (done.returncode, done.stdout) == (
        1,
        "kept 1 t: constraints.ini:1 #: max=900, got 999\nreplayed 774, kept 1\n",
    )
    process.kill()
    back = connect(again := launch(), "away", durable=True)
    assert back.receive().properties.user == (("unit", "C"),)
    assert back.payloads(773) == [b"%d" % value for value in range(127, 900)]
    back.assert_quiet()
    assert payloads(admin_of(again)) == ["999"]


def test_replay_leaves_out_what_was_delivered_never_due_or_expired(clock, start, connect, admin_of):
    broker = start("t { max=125 }\nw {\nmode=warn\nmax=125\n}")
    publisher = connect(broker, "p", V311, will=mqtt.Will("t", b"300", 1))
    publisher.publish("w", b"300")
    connect(broker).publish("t", b"300", message_expiry=10)
    broker.stop()
    clock.advance(20)
    reasons = [kept["reason"] for kept in admin_of(start()).ask("dead-letters/replay")["kept"]]
    assert reasons == ["it is a will that was never due", "it was delivered when it came", "it has expired"]


def test_replay_does_not_replace_a_newer_retained_message(clock, start, connect, admin_of):
    broker = start(RULES)
    publisher = connect(broker)
    for topic, payload in (("a", b"300"), ("a", b"20"), ("b", b"20"), ("b", b"300")):
        clock.advance(1)
        publisher.publish(topic, payload, retain=True)
    broker.stop()
    admin = admin_of(start())
    assert admin.ask("dead-letters/replay")["replayed"] == 2
    assert [found["payload"] for found in admin.retained()] == ["20", "300"]


def test_command_lists_escaped_text_and_purges_only_what_is_named(process, connect, command):
    assert command().stderr == "no dead letters\n"
    publisher = connect(process)
    for topic, payload in (("a\n\x1b[2J", b"\x1b" + b"x" * 100), ("b", b"\xff"), ("c", b"300")):
        publisher.publish(topic, payload)
    heading, *rows = command().stdout.splitlines()
    assert heading.split() == ["ID", "TIME", "KIND", "IDENTITY", "TOPIC", "REASON"]
    assert [row.split()[4] for row in rows] == ["a\\n\\x1b[2J", "b", "c"]
    assert command("list", 1).stdout.endswith("\\x1b" + "x" * 100 + "\n")
    assert json.loads(command("--last", 2, "--json").stdout.splitlines()[0])["payload_base64"] == "/w=="
    for mistake in (["purge"], ["replay"], ["purge", "--all", "--last", 1], ["--since", "soon"], ["--topic", "a/#/"]):
        assert command(*mistake).returncode == 2
    assert command("purge", "--all", "--dry-run").stdout == "would purge 3\n"
    assert command("purge", "--topic", "b").stdout == "purged 1\n"
    assert command("purge", 2).returncode == 1
    assert command("--since", "1h", "--identity", "anonymous").stderr == "2 of 2 dead letters\n"


def test_command_follows_until_it_is_interrupted(process, connect, spawn):
    publisher = connect(process)
    publisher.publish("t", b"200")
    following = spawn(*SECUREBROKER, "dead-letters", "--follow", "--json", "--topic", "t", "--url", process.url)
    assert following.stderr.readline().startswith("waiting for more")
    for topic, payload in (("other", b"300"), ("t", b"400")):
        publisher.publish(topic, payload)
    assert [json.loads(following.stdout.readline())["payload"] for _ in range(2)] == ["200", "400"]
    following.terminate()
    assert (following.wait(), following.stdout.read()) == (0, "")
