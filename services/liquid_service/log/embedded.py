"""The message log as one SQLite file, for a service without a broker."""

import queue
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log import DeadLetter, Offsets, Record
from liquid_service.log.blob_store import BlobStore
from liquid_service.settings import MIB

_FORMAT_VERSION = 1
_PARTITION_KEY = "0"
_MAX_DEAD_LETTERS = 1000
_MAX_READ_BYTES = 2 * MIB
_SCHEMA = """
CREATE TABLE log (id TEXT NOT NULL, next INTEGER NOT NULL);
CREATE TABLE messages (offset INTEGER PRIMARY KEY, time REAL NOT NULL, key BLOB, value BLOB NOT NULL);
CREATE TABLE dead_letters (
    partition INTEGER NOT NULL, offset INTEGER PRIMARY KEY,
    code TEXT NOT NULL, reason TEXT NOT NULL, value BLOB NOT NULL
);
"""


class _AppendRequest(NamedTuple):
    body: bytes
    idempotency_key: bytes | None
    future: Future[tuple[int, int]]


class EmbeddedLog:
    """A `MessageLog` with one partition.

    The lock on the state directory makes this process the only trainer, so the log is also its own `LeaderLease`.
    """

    topic = "embedded"
    staleness_seconds = None

    def __init__(self, path: Path, model_name: str) -> None:
        self.is_available = True
        self.topic_ids: dict[str, str] = {}
        self._path = path
        self._model_name = model_name
        try:
            self._write_connection = self._open_database()
            self.log_id, end_offset = self._write_connection.execute("SELECT id, next FROM log").fetchone()
        except sqlite3.OperationalError as error:
            raise UnavailableError(f"cannot open {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise FatalError(
                f"{path} is damaged ({error}). Restore it, or move it away and start once with --accept-lost-data"
            ) from None
        self.end_offsets = {_PARTITION_KEY: end_offset}
        self._read_connection = sqlite3.connect(path, check_same_thread=False)
        self._next_offset = 0
        self._write_lock = threading.Lock()
        self._append_event = threading.Event()
        self._append_requests: queue.SimpleQueue[_AppendRequest | None] = queue.SimpleQueue()
        self._append_thread = threading.Thread(target=self._run_group_commits, name="log-writer", daemon=True)
        self._append_thread.start()

    def _open_database(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, check_same_thread=False)
        (format_version,) = connection.execute("PRAGMA user_version").fetchone()
        if format_version > _FORMAT_VERSION:
            raise FatalError(f"{self._path} was written by a newer liquid-stream: upgrade to read it")
        if not format_version:
            connection.executescript(
                f"PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA}"
                f"INSERT INTO log VALUES ('{uuid.uuid4()}', 0); PRAGMA user_version = {_FORMAT_VERSION}; COMMIT;"
            )
        connection.executescript(
            f"PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = {16 * MIB};"
            "PRAGMA secure_delete = FAST;"  # zeroes deleted messages, which may be those of a deleted key
        )
        return connection

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._write_lock, self._write_connection:
                yield self._write_connection
        except sqlite3.Error as error:
            raise UnavailableError(f"cannot write to the log: {error}") from None

    def append_message(self, body: bytes, key: bytes | None = None) -> Future[tuple[int, int]]:
        future: Future[tuple[int, int]] = Future()
        future.set_running_or_notify_cancel()
        self._append_requests.put(_AppendRequest(body, key, future))
        return future

    def _run_group_commits(self) -> None:
        """Commit all the messages that arrived during one fsync with the next one. None in the queue ends the loop."""
        is_closing = False
        while not is_closing:
            requests = [self._append_requests.get()]
            requests += [self._append_requests.get() for _ in range(self._append_requests.qsize())]
            is_closing = None in requests
            self._commit_requests([request for request in requests if request is not None])

    def _commit_requests(self, requests: list[_AppendRequest]) -> None:
        try:
            with self._open_transaction() as connection:
                (start_offset,) = connection.execute("SELECT next FROM log").fetchone()
                end_offset = start_offset + len(requests)
                rows = [
                    (offset, time.time(), request.idempotency_key, request.body)
                    for offset, request in enumerate(requests, start_offset)
                ]
                connection.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
                connection.execute("UPDATE log SET next = ?", (end_offset,))
        except UnavailableError as error:
            self.is_available = False
            for request in requests:
                request.future.set_exception(error)
        else:
            self.is_available = True
            self.end_offsets = {_PARTITION_KEY: end_offset}
            self._append_event.set()
            for offset, request in enumerate(requests, start_offset):
                request.future.set_result((0, offset))

    def read_dead_letters(self, count: int) -> list[DeadLetter]:
        with self._open_transaction() as connection:
            rows = connection.execute("SELECT * FROM dead_letters ORDER BY offset DESC LIMIT ?", (count,)).fetchall()
        return [DeadLetter(self.topic, *row) for row in reversed(rows)]

    def follow_leader(
        self, on_snapshots: Callable[[Sequence[bytes]], bool], stop_event: threading.Event, blobs: BlobStore | None
    ) -> EmbeddedLog:
        return self

    def take_snapshots(self) -> Sequence[bytes]:
        return ()

    def fetch_offset_ranges(self) -> dict[str, range]:
        query = "SELECT coalesce((SELECT min(offset) FROM messages), next), next FROM log"
        with self._open_transaction() as connection:
            start_offset, end_offset = connection.execute(query).fetchone()
        return {_PARTITION_KEY: range(start_offset, end_offset)}

    def find_offsets(self, timestamp: float) -> Offsets:
        raise TypeError("the embedded log is always read from its start")

    def was_trimmed(self) -> bool:
        return self.fetch_offset_ranges()[_PARTITION_KEY].start > 0

    def seek_offsets(self, offsets: Offsets) -> None:
        self._next_offset = offsets[_PARTITION_KEY]

    def read_records(self, max_records: int, timeout: float) -> list[Record]:
        if self._next_offset >= self.end_offsets[_PARTITION_KEY]:
            self._append_event.wait(timeout)
            self._append_event.clear()
        records = []
        size_bytes = 0
        query = "SELECT offset, time, value, key FROM messages WHERE offset >= ? ORDER BY offset LIMIT ?"
        with closing(self._read_connection.execute(query, (self._next_offset, max_records))) as rows:
            for offset, timestamp, value, idempotency_key in rows:
                records.append(
                    Record(_PARTITION_KEY, offset, timestamp, value, None, idempotency_key, self._model_name)
                )
                self._next_offset = offset + 1
                size_bytes += len(value)
                if size_bytes > _MAX_READ_BYTES:
                    break
        return records

    def peek_records(self, partition_keys: Collection[str]) -> list[Record]:
        return []  # a single partition is never blocked by another

    def publish_prediction(self, key: bytes, prediction: bytes) -> None:
        raise TypeError("the embedded log has no predictions topic")

    def commit_snapshot(
        self, snapshot: bytes | None, blob_digests: set[str], dead_letters: Sequence[DeadLetter]
    ) -> bool:
        if dead_letters:
            rows = [dead_letter[1:] for dead_letter in dead_letters]  # the table has no topic column
            newest_query = "SELECT offset FROM dead_letters ORDER BY offset DESC LIMIT ?"
            with self._open_transaction() as connection:
                # REPLACE, because a replay after a crash produces the same dead letters again.
                connection.executemany("REPLACE INTO dead_letters VALUES (?, ?, ?, ?, ?)", rows)
                connection.execute(
                    f"DELETE FROM dead_letters WHERE offset NOT IN ({newest_query})", (_MAX_DEAD_LETTERS,)
                )
        return False

    def check_lease(self) -> None:
        """Do nothing, since no other process can acquire the lease."""

    def get_disk_usage_bytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        with self._open_transaction() as connection:
            (size_bytes,) = connection.execute(query).fetchone()
        return int(size_bytes)

    def trim_log(self, newest_offsets: Offsets, oldest_offsets: Offsets) -> None:
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM messages WHERE offset < ?", (oldest_offsets.get(_PARTITION_KEY, 0),))

    def release_lease(self, resign: bool) -> None:
        """Do nothing, since this process also holds the next lease."""

    def close(self) -> None:
        self._append_requests.put(None)
        self._append_thread.join()
        self._read_connection.close()
        with self._write_lock:
            self._write_connection.close()
