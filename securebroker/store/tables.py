"""The SQL that writes changes to the tables of `schema.sql` and reads them back. Every call here blocks."""

from collections.abc import Callable, Collection, Mapping
from sqlite3 import Connection
from typing import Any, TypeVar

from msgspec import convert, msgpack, structs

from ..constraints import Lane
from ..message import Envelope, sizes
from . import letters
from .interface import (
    CHUNK_BYTES,
    Changes,
    Chunk,
    CursorRow,
    FlightRow,
    Gap,
    GroupRow,
    Intake,
    SavedGroup,
    SavedSession,
    SavedStream,
    SessionRow,
    Snapshot,
    StreamRow,
    SubscriptionRow,
    WillRow,
)
from .statements import Row, batches, delete, insert, take_page

T = TypeVar("T")

_CHUNKS = "SELECT stop, stop_offset, messages, data FROM chunk LEFT JOIN payload ON payload.id = chunk.payload"

_pack = msgpack.encode
_unpack_message = msgpack.Decoder(Envelope).decode
_unpack_messages = msgpack.Decoder(list[Envelope]).decode
_unpack_lane = msgpack.Decoder(Lane).decode
_unpack_gaps = msgpack.Decoder(tuple[Gap, ...]).decode

# A chunk does not say where it starts, so the one that reaches the start of a hole stays.
_DELETE_HOLE = """
    DELETE FROM chunk WHERE stream = :stream AND stop <= :stop
    AND stop > (SELECT min(stop) FROM chunk WHERE stream = :stream AND stop >= :start)
"""


def write(db: Connection, changes: Changes) -> None:
    """Applies `changes` inside the caller's transaction."""
    large = {last.id: last.payload for chunk in changes.chunks if _is_large(last := chunk.messages[-1])}
    insert(db, "payload", large.items())
    insert(db, "chunk", map(_chunk_columns, changes.chunks))
    insert(db, "message", ((key, _pack(message)) for key, message in changes.messages.items()))
    _apply(db, "stream", "id", changes.streams, _stream_columns)
    _apply(db, "share", "id", changes.groups, _group_columns)
    _apply(db, "session", "id", changes.sessions, _session_columns)
    _apply(db, "subscription", "session filter", changes.subscriptions, _subscription_columns)
    _apply(
        db,
        "cursor",
        "session stream",
        changes.cursors,
        lambda row: (row.position, row.offset, int(row.intake), _pack(row.gaps)),
    )
    _apply(db, "flight", "session sequence", changes.flights, _flight_columns)
    _apply(db, "receipt", "session packet_id", changes.receipts, lambda _: ())
    _apply(db, "will", "session", changes.wills, lambda will: (will.delay_s, _pack(will.message)))
    _apply(db, "retained", "topic", changes.retained, lambda message: (_pack(message),))
    _apply(db, "topic", "name", changes.topics, lambda _: ())
    _apply(db, "safeguard", "name", changes.safeguards, lambda _: ())
    if changes.letters:
        letters.write(db, changes.letters)
    for table in ("subscription", "cursor", "flight", "receipt"):
        delete(db, table, ["session"], _deleted(changes.sessions) + _deleted(changes.groups))
    delete(db, "chunk", ["stream"], _deleted(changes.streams))
    for values, parameters in batches(changes.trims.items()):
        db.execute(
            f"DELETE FROM chunk WHERE rowid IN (SELECT chunk.rowid FROM ({values}) "
            "CROSS JOIN chunk ON stream = column1 AND stop <= column2)",
            parameters,
        )
    for stream, start, stop in changes.holes:
        db.execute(_DELETE_HOLE, {"stream": stream, "start": start, "stop": stop})


def _is_large(message: Envelope) -> bool:
    return len(message.payload) >= CHUNK_BYTES


def _chunk_columns(chunk: Chunk) -> Row:
    messages, last = chunk.messages, chunk.messages[-1]
    if _is_large(last):
        messages = [*messages[:-1], structs.replace(last, payload=b"")]
    return chunk.stream, chunk.stop, chunk.stop_offset, last.id, last.id if _is_large(last) else None, _pack(messages)


def _unpack_chunk(packed: bytes, large_payload: bytes | None) -> list[Envelope]:
    messages = _unpack_messages(packed)
    if large_payload is not None:
        messages[-1].payload = large_payload
    return messages


def _session_columns(row: SessionRow) -> Row:
    return row.identity, row.client_id, row.expiry_s, row.left_at, row.sequence, _pack(row.drops)


def _subscription_columns(row: SubscriptionRow) -> Row:
    return structs.astuple(row)


def _stream_columns(row: StreamRow) -> Row:
    return row.filter, row.where, row.reader, row.is_mortal, _pack(row.lane)


def _group_columns(row: GroupRow) -> Row:
    return row.name, row.where, row.partitions, row.is_kept, _pack(row.drops)


def _flight_columns(row: FlightRow) -> Row:
    return row.message_id, row.size, row.qos, row.retain, _pack(row.identifiers), row.released, row.failures, row.due


def _apply(db: Connection, table: str, key: str, changes: Mapping[Any, T | None], columns: Callable[[T], Row]) -> None:
    if changes:
        insert(db, table, (_row(k) + columns(value) for k, value in changes.items() if value is not None))
        delete(db, table, key.split(), _deleted(changes))


def _row(key: object) -> Row:
    return key if isinstance(key, tuple) else (key,)


def _deleted(changes: Mapping[Any, object]) -> list[Row]:
    return [_row(key) for key, value in changes.items() if value is None]


def read_snapshot(db: Connection) -> Snapshot:
    [(last_id,)] = db.execute(
        "SELECT coalesce(max(id), 0) FROM (SELECT id FROM message UNION ALL SELECT replay_id FROM subscription)"
    )
    streams = {}
    for key, topic_filter, where, reader, is_mortal, lane in db.execute("SELECT * FROM stream").fetchall():
        query = "SELECT stop, stop_offset, last_id FROM chunk WHERE stream = ? ORDER BY stop DESC LIMIT 1"
        stop, stop_offset, newest = db.execute(query, (key,)).fetchone() or (0, 0, 0)
        row = StreamRow(topic_filter, where, _unpack_lane(lane), bool(is_mortal), reader)
        streams[key] = SavedStream(row, stop, stop_offset)
        last_id = max(last_id, newest)
    for owner, key, position, offset, intake, gaps in db.execute("SELECT * FROM cursor"):
        streams[key].cursors[owner] = CursorRow(position, offset, _unpack_gaps(gaps), Intake(intake))
    wills = {
        key: WillRow(_unpack_message(message), delay_s) for key, delay_s, message in db.execute("SELECT * FROM will")
    }
    retained = [_unpack_message(message) for (message,) in db.execute("SELECT message FROM retained")]
    last_id = max([last_id, *(message.id for message in retained)])
    safeguards = {name for (name,) in db.execute("SELECT name FROM safeguard")}
    topics = {name for (name,) in db.execute("SELECT name FROM topic")}
    return Snapshot(*_read_owners(db), streams, wills, retained, last_id, safeguards, topics)


def _read_owners(db: Connection) -> tuple[dict[int, SavedSession], dict[int, SavedGroup]]:
    sessions = {
        key: SavedSession(SessionRow(identity, client_id, expiry_s, left_at, sequence, msgpack.decode(drops)))
        for key, identity, client_id, expiry_s, left_at, sequence, drops in db.execute("SELECT * FROM session")
    }
    groups = {
        key: SavedGroup(GroupRow(name, where, partitions, bool(is_kept), msgpack.decode(drops)))
        for key, name, where, partitions, is_kept, drops in db.execute("SELECT * FROM share")
    }
    for key, topic_filter, *columns in db.execute("SELECT * FROM subscription"):
        options = dict(zip(SubscriptionRow.__struct_fields__, columns, strict=True))
        sessions[key].subscriptions[topic_filter] = convert(options, SubscriptionRow, strict=False)
    for key, sequence, message, size, qos, retain, identifiers, released, failures, due in db.execute(
        "SELECT * FROM flight ORDER BY session, sequence"
    ):
        ids = tuple(msgpack.decode(identifiers))
        flight = FlightRow(sequence, message, size, qos, bool(retain), ids, bool(released), failures, due)
        (sessions.get(key) or groups[key]).flights.append(flight)
    for key, packet_id in db.execute("SELECT * FROM receipt"):
        sessions[key].receipts.add(packet_id)
    return sessions, groups


def read_page(db: Connection, stream: int, position: int, max_bytes: int) -> list[Envelope]:
    page: list[Envelope] = []
    query = f"{_CHUNKS} WHERE stream = ? AND stop > ? ORDER BY stop"
    for stop, _, packed, large in db.execute(query, (stream, position)):
        messages = _unpack_chunk(packed, large)
        if stop - len(messages) > position:
            break
        page += messages[position - stop :]
        position = stop
        max_bytes -= len(packed) + len(large or b"")
        if max_bytes <= 0:
            break
    return page


def read_messages(db: Connection, ids: Collection[int]) -> dict[int, Envelope]:
    return {
        key: _unpack_message(message)
        for values, parameters in batches([(key,) for key in ids])
        for key, message in db.execute(f"SELECT * FROM message WHERE id IN ({values})", parameters)
    }


def read_retained(db: Connection, after: str) -> list[Envelope]:
    rows = take_page(db.execute("SELECT message FROM retained WHERE topic > ? ORDER BY topic", (after,)))
    return [_unpack_message(message) for (message,) in rows]


def offset_at(db: Connection, stream: int, position: int) -> int:
    """The size of all that the stream has held before `position`, as far as its chunks tell."""
    query = f"{_CHUNKS} WHERE stream = ? AND stop >= ? ORDER BY stop LIMIT 1"
    if (found := db.execute(query, (stream, position)).fetchone()) is None:
        return 0
    stop, offset, packed, large = found
    return int(offset) - sum(sizes(_unpack_chunk(packed, large))[::-1][: stop - position])


def find_offset(db: Connection, stream: int, offset: int) -> int | None:
    query = f"{_CHUNKS} WHERE stream = ? AND stop_offset >= ? ORDER BY stop LIMIT 1"
    found: tuple[int, int, bytes, bytes | None] | None = db.execute(query, (stream, offset)).fetchone()
    if found is None:
        return None
    position, at, packed, large = found
    for size in reversed(sizes(_unpack_chunk(packed, large))):
        if at - size < offset:
            break
        position, at = position - 1, at - size
    return position
