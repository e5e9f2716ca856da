"""The SDK against securebroker and, wherever `server` is used, against Mosquitto too."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import pytest
from support.programs import Mosquitto, free_port
from support.waiting import PATIENCE_S, wait_until

import securebroker
from securebroker import AsyncClient, Broker, Client, ConfigError, ConnectionFailed, Displaced, Rejected, Timeout, Will
from securebroker.mqtt import packets as mqtt


@pytest.fixture(params=["securebroker", "mosquitto"])
def server(request, tmp_path, cleanup):
    return cleanup.enter_context(Broker() if request.param == "securebroker" else Mosquitto(tmp_path))


@pytest.fixture
def client(cleanup):
    return lambda broker, **options: cleanup.enter_context(Client(broker.url, **options))


def texts(subscription, count):
    return [subscription.get(PATIENCE_S).text for _ in range(count)]


@dataclass
class Reading:
    temp: float


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_bytes_and_text_go_as_they_are_and_the_rest_as_json(server, client, qos):
    me = client(server)
    messages = me.subscribe("a/+", qos=2)
    for payload in (b"\xff", "é", 300, True, None, {"a": [1.5]}, Reading(2.0)):
        me.publish("a/b", payload, qos=qos)
    got = list(islice(messages, 7))
    assert [m.payload for m in got] == [
        b"\xff",
        "é".encode(),
        b"300",
        b"true",
        b"null",
        b'{"a":[1.5]}',
        b'{"temp":2.0}',
    ]
    assert (got[1].topic, got[1].text, got[1].qos, got[5].json()) == ("a/b", "é", qos, {"a": [1.5]})


def test_properties_and_retained_messages(server, client):
    extras = {"properties": {"k": "v"}, "content_type": "a/b", "response_topic": "r", "correlation_data": b"1"}
    client(server).publish("t", "x", retain=True, **extras)
    message = client(server).subscribe("t").get(PATIENCE_S)
    assert message.retain
    assert {name: getattr(message, name) for name in extras} == extras


def test_each_overlapping_subscription_sees_a_message_once(server, client):
    me = client(server)
    me.publish("a/b", "retained", retain=True)
    wide, narrow = me.subscribe("a/#"), me.subscribe("a/b")
    me.publish("a/b", "live")
    me.publish("a/b", "last")
    assert texts(wide, 3) == texts(narrow, 3) == ["retained", "live", "last"]


def test_more_messages_than_the_window_holds(server):
    async def scenario():
        async with AsyncClient(server.url) as me:
            messages, got = await me.subscribe("t"), []
            for first in range(0, 3000, 500):
                await asyncio.gather(*(me.publish("t", n) for n in range(first, first + 500)))
                got += [(await messages.get(PATIENCE_S)).json() for _ in range(500)]
            return got

    assert asyncio.run(scenario()) == list(range(3000))


@pytest.mark.parametrize("qos", [1, 2])
def test_backlog_waits_for_subscribe_and_leaving_early_keeps_the_current_message(server, client, qos):
    with Client(server.url, session="display") as me:
        me.subscribe("a", qos=qos)
    for n in range(4):
        client(server).publish("a", n, qos=qos)
    with Client(server.url, session="display") as me:
        assert me.session_present
        me.publish("elsewhere")  # by now the backlog has arrived
        for message in me.subscribe("a", qos=qos):
            if message.text == "2":
                break
    assert texts(client(server, session="display").subscribe("a", qos=qos), 2) == ["2", "3"]


def test_ack_settles_a_message_without_asking_for_the_next(server, client):
    with Client(server.url, session="s") as me:
        messages = me.subscribe("t")
        me.publish("t", "first")
        me.publish("t", "second")
        messages.get(PATIENCE_S).ack()
    assert texts(client(server, session="s").subscribe("t"), 1) == ["second"]


CONSUMER = """
import os, sys
from securebroker import Client
with Client(sys.argv[1], session="worker") as client:
    for job in client.subscribe("jobs"):
        if job.text == "fatal":
            client.publish("progress", "half done")
            os.kill(os.getpid(), 9) if sys.argv[2] == "killed" else 1 / 0
"""


@pytest.mark.parametrize("end", ["killed", "raises"])
def test_message_whose_handler_did_not_finish_comes_again(server, client, end):
    with Client(server.url, session="worker") as worker:
        worker.subscribe("jobs")
    for job in ("fine", "fatal", "later"):
        client(server).publish("jobs", job)
    done = subprocess.run([sys.executable, "-c", CONSUMER, server.url, end], capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == (-9 if end == "killed" else 1)
    assert texts(client(server, session="worker").subscribe("jobs"), 2) == ["fatal", "later"]


def test_loops_end_on_unsubscribe_and_on_close(server, client):
    me = client(server)
    with ThreadPoolExecutor() as pool:
        first, second = (pool.submit(list, me.subscribe(topic)) for topic in "ab")
        me.unsubscribe("a")
        assert first.result(PATIENCE_S) == []
        me.close()
        assert second.result(PATIENCE_S) == []
    with pytest.raises(ConnectionFailed, match="not connected"):
        me.publish("t")


def test_async_loop_acknowledges_like_the_other(server):
    async def take_until(last):
        async with AsyncClient(server.url, session="s") as me:
            messages, got = await me.subscribe("t"), []
            for text in () if me.session_present else "abc":
                await me.publish("t", text)
            async for message in messages:
                got.append(message.text)
                if message.text == last:
                    return got
        return None

    assert [asyncio.run(take_until("b")), asyncio.run(take_until("c"))] == [["a", "b"], ["b", "c"]]


def test_refusal_raises_with_the_brokers_reason_and_the_client_goes_on(start, client):
    me = client(start("t { max=125 }", "--max-message 1KiB"))
    for qos in (1, 2):
        with pytest.raises(Rejected) as refusal:
            me.publish("t", 300, qos=qos)
        assert (refusal.value.code, refusal.value.reason) == (0x99, "<constraints>:1 t: max=125, got 300")
    with pytest.raises(Rejected, match="at most 1024"):
        me.publish("t", bytes(2000))
    with pytest.raises(Rejected, match="shared subscriptions"):
        me.subscribe("$share/g/t")
    me.publish("t", 20)


def test_will_is_judged_at_connect_and_not_published_after_close(start, client):
    broker = start("t { max=125 }")
    with pytest.raises(Rejected, match="the will is refused"):
        client(broker, will=Will("t", 300))
    watcher = client(broker)
    wills = watcher.subscribe("t")
    client(broker, will=Will("t", 1)).close()
    watcher.publish("t", 2)
    assert texts(wills, 1) == ["2"]


@pytest.mark.parametrize("keeps_session", [True, False])
def test_loop_carries_on_across_a_restart_and_is_told_of_a_gap(tmp_path, cleanup, client, keeps_session):
    broker = cleanup.enter_context(Broker(data=tmp_path / "data" if keeps_session else None))
    me = client(broker, session="s")
    subscription = me.subscribe("t")
    loop = iter(subscription)
    me.publish("t", "before")
    assert next(loop).text == "before"
    broker.stop()
    wait_until(lambda: not me.connected)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(me.publish, "t", "after")
        broker.start()
        waiting.result(PATIENCE_S)
    message = next(message for message in loop if message.text == "after")
    assert (message.after_gap, subscription.gaps) == (not keeps_session, int(not keeps_session))


def test_loop_carries_on_across_a_restart_of_mosquitto(tmp_path, cleanup):
    mosquitto = Mosquitto(tmp_path)
    with mosquitto:
        me = cleanup.enter_context(Client(mosquitto.url))
        messages = me.subscribe("t")
    with mosquitto:
        me.publish("t", "after")
        message = messages.get(PATIENCE_S)
    assert (message.text, message.after_gap) == ("after", True)


def test_qos_2_is_exactly_once_through_crashes(launch, client):
    port = free_port()
    broker = launch("TCPListener", "-p", port)
    publisher, messages = client(broker, session="p"), client(broker, session="s").subscribe("t", qos=2)
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(lambda: [publisher.publish("t", n, qos=2) for n in range(600)])
        got = []
        for _ in range(3):
            got += texts(messages, 150)
            broker.kill()
            broker = launch("TCPListener", "-p", port)
        publishing.result(PATIENCE_S)
    assert got + texts(messages, 150) == [str(n) for n in range(600)]


def test_unread_messages_are_not_doubled_by_a_reconnection(broker, client):
    me = client(broker, session="s")
    messages = me.subscribe("t")
    for text in "ab":
        me.publish("t", text)
    me.publish("elsewhere")
    broker.stop()
    broker.start()
    me.publish("t", "c")
    assert texts(messages, 3) == ["a", "b", "c"]


def test_qos_2_identifiers_left_open_by_a_dead_process_swallow_nothing(broker, connect, client, monkeypatch):
    monkeypatch.setattr("securebroker.client.requests.random.randrange", lambda _: 0)
    dead = connect(broker, "p", durable=True)
    dead.send(mqtt.Publish("t", b"old", 2, False, 1))
    dead.vanish()
    messages = client(broker).subscribe("t")
    client(broker, session="p").publish("t", "new", qos=2)
    assert texts(messages, 1) == ["new"]


def test_displaced_client_raises_instead_of_fighting_back(broker, client):
    old = client(broker, session="s")
    messages = old.subscribe("t")
    new = client(broker, session="s")
    with pytest.raises(Displaced):
        list(messages)
    with pytest.raises(Displaced):
        old.publish("t")
    assert new.connected


def test_lasting_fault_on_reconnecting_is_raised(certs, start, client):
    broker = start(line="SSLListener -p 0 --host 127.0.0.1")
    messages = client(broker, ca=certs / "ca.pem", cert=certs / "client.pem").subscribe("t")
    broker.stop()
    start(line=f"SSLListener -p {broker.port} --host 127.0.0.1 -t certs/admin.pem")
    with pytest.raises(ConnectionFailed, match="does not trust"):
        messages.get(PATIENCE_S)


def test_every_wait_can_time_out(broker, client):
    me = client(broker)
    with pytest.raises(Timeout, match="no message came for 't'"):
        me.subscribe("t").get(timeout=0.01)
    broker.stop()
    wait_until(lambda: not me.connected)
    for request in (me.publish, me.subscribe, me.unsubscribe):
        with pytest.raises(TimeoutError, match="it was not sent"):
            request("t", timeout=0.01)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(ConnectionFailed, match="in time"):
        Client(f"mqtt://127.0.0.1:{mute.getsockname()[1]}", timeout=0.05).connect()


def test_broker_that_stops_answering_pings_is_given_up_on(caplog):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:

        def accept():
            connection, _ = server.accept()
            connection.sendall(bytes.fromhex("2003000000"))
            return connection

        accepted = pool.submit(accept)
        with Client(f"mqtt://127.0.0.1:{server.getsockname()[1]}", keep_alive=1), accepted.result():
            wait_until(lambda: "did not answer a ping" in caplog.text)


def test_program_that_does_not_read_loses_only_qos_0_and_is_told(broker, client, monkeypatch):
    monkeypatch.setattr("securebroker.client.subscription.MAX_UNREAD_BYTES", 1)
    me = client(broker)
    messages = me.subscribe("t")
    for text, qos in [("kept", 0), ("dropped", 0), ("always kept", 1)]:
        me.publish("t", text, qos=qos)
    me.publish("elsewhere")
    assert [(m.text, m.after_gap) for m in islice(messages, 2)] == [("kept", False), ("always kept", True)]


def test_failed_connection_is_quick_and_leaves_no_thread():
    threads = threading.active_count()
    with pytest.raises(ConnectionFailed, match="is the broker running"):
        Client(f"mqtt://127.0.0.1:{free_port()}").connect()
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda me: me.publish("a/+"), "wildcards"),
        (lambda me: me.publish("t", qos=3), "qos must be"),
        (lambda me: me.publish("t", float("nan")), "cannot send this payload"),
        (lambda me: me.publish("t", object()), "cannot send this payload"),
        (lambda me: me.publish("t", properties={"n": 1}), "properties are str"),
        (lambda me: me.publish("t", expiry=-1), "whole seconds"),
        (lambda me: me.subscribe("a/#/b"), "last level"),
        (lambda me: Client("localhost:5434"), "write mqtts://HOST:PORT"),
        (lambda me: Client("mqtt://localhost", ca="ca.pem"), "write mqtts://"),
        (lambda me: Client("mqtts://localhost", ca="absent.pem"), "absent.pem: No such file"),
    ],
)
def test_callers_mistake_is_explained_and_harms_nothing(broker, client, mistake, advice):
    me = client(broker)
    with pytest.raises(ConfigError, match=advice):
        mistake(me)
    me.publish("t")


def test_broker_embeds_in_asyncio_and_leaves_nothing_behind(tmp_path):
    async def scenario():
        async with Broker(constraints="t { type=int }") as broker, AsyncClient(broker.url) as me:
            with pytest.raises(Rejected):
                await me.publish("t", "x")

    asyncio.run(scenario())
    assert list(tmp_path.iterdir()) == []


def test_every_public_name_exists():
    assert [name for name in securebroker.__all__ if not hasattr(securebroker, name)] == []
