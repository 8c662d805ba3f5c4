"""Compare `LabelJoin`, with small segments and restarts, against a reference that keeps every row in a list."""

import math
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.join import buffer, class_quotas, key_index, segment
from liquid_service.join.delays import LabelDelays
from liquid_service.join.label_join import LabelJoin, SavedJoin
from liquid_service.join.segment import DELETED, LEARNED, WAITING, StoredRow
from liquid_service.join.watermark import Watermark
from liquid_service.log.blob_store import BlobStore
from liquid_service.settings import Settings

LABEL_AFTER = 40


@dataclass
class Row:
    id: str
    record_index: int
    label: bool | None = None
    state: str = "queued"


class ReferenceJoin:
    """Each id has one row and one true label, either of which may be delivered any number of times."""

    def __init__(self, has_default, max_rows):
        self.has_default = has_default
        self.max_rows = max_rows
        self.timestamps = []
        self.watermarks = []
        self.rows = []
        self.early_labels = {}
        self.delays = LabelDelays()

    def begin_record(self, timestamp):
        self.timestamps.append(timestamp)
        median = statistics.median_low(self.timestamps[-9:]) if len(self.timestamps) >= 5 else 0
        self.watermarks.append(max([median, *self.watermarks]))

    def get_age(self, row):
        later_watermarks = self.watermarks[row.record_index + 4 :]
        return later_watermarks[-1] - later_watermarks[0] if later_watermarks else -math.inf

    def find_row(self, row_id):
        return next((row for row in self.rows if row.id == row_id), None)

    def add_row(self, row_id):
        if not self.find_row(row_id):
            self.rows.append(Row(row_id, len(self.timestamps) - 1))
            if row_id in self.early_labels:
                self.add_label(row_id, self.early_labels.pop(row_id))

    def add_label(self, row_id, label):
        row = self.find_row(row_id)
        if row is None:
            self.early_labels.setdefault(row_id, label)
        elif row.label is None or label != row.label:
            self.delays.record_delay(label, max(self.get_age(row), 0), self.watermarks[-1])
            row.label = label
            row.state = "queued" if row.state == "queued" else "overdue"

    def select_rows(self, *states):
        return [row for row in self.rows if row.state in states]

    def pop_row(self):
        """Return the (id, label) of the next row to learn, or None if no row is due."""
        while len(self.early_labels) > self.max_rows:
            del self.early_labels[next(iter(self.early_labels))]
        unlearned = self.select_rows("queued", "bypassed", "overdue")
        for row in unlearned[: -self.max_rows]:
            if self.has_default or row.label is not None:
                return self.release_row(row)
            self.rows.remove(row)

        if overdue := self.select_rows("overdue"):
            return self.release_row(overdue[0])
        queue = self.select_rows("queued")
        if not queue:
            return None
        first_labelled = next((row for row in queue if row.label is not None), None)
        if self.has_default:
            is_prompt = queue[0] is first_labelled and False in self.delays.histograms
            is_mature = self.get_age(queue[0]) >= LABEL_AFTER
            return self.release_row(queue[0]) if is_prompt or is_mature else None

        if first_labelled is None:
            return None
        if first_labelled is queue[0]:
            is_due = len(self.delays.histograms) > 1 or all(row.label is not None for row in queue)
        else:
            is_due = self.delays.is_mature(max(self.get_age(first_labelled), 0), self.watermarks[-1])
        if not is_due:
            return None
        for row in queue[: queue.index(first_labelled)]:
            row.state = "bypassed"
        return self.release_row(first_labelled)

    def release_row(self, row):
        row.state = "learned"
        row.label = bool(row.label)
        return row.id, row.label


@contextmanager
def create_small_blob_store():
    """Yield a temporary `BlobStore` and its directory, with size limits so small that a few rows fill a segment."""
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(buffer, SEGMENT_BYTES=400, BLOCK_ROWS=2))
        stack.enter_context(patch.multiple(segment, MAX_BLOB_BYTES=300, BLOCK_ROWS=2))
        stack.enter_context(patch.multiple(key_index, MAX_RECENT_KEYS=7, _SHARD_SHIFT=62, _SHARD_COUNT=4))
        stack.enter_context(patch.object(class_quotas, "MIN_BURST", 1000))
        stack.enter_context(patch("os.fsync"))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield BlobStore(directory), directory


ENTRIES = st.lists(st.tuples(st.booleans(), st.integers(0, 39)), max_size=4)
RECORDS = st.lists(
    st.tuples(ENTRIES, st.integers(0, 9), st.sampled_from([0] * 8 + [-500, 500]), st.booleans()),
    min_size=20,
    max_size=80,
)


@settings(max_examples=120)
@given(RECORDS, st.booleans(), st.sampled_from([5, 1000]))
def test_join_releases_the_same_rows_as_the_reference(records, has_default, max_rows):
    default_label_settings = {"default_label": False, "label_after": LABEL_AFTER} if has_default else {}
    join_settings = Settings(max_waiting_rows=max_rows, **default_label_settings)
    reference = ReferenceJoin(has_default, max_rows)
    watermark = Watermark()
    now = 1000
    with create_small_blob_store() as (blob_store, _):
        join = LabelJoin(join_settings, blob_store)
        for entries, gap, clock_error, is_restarted in records:
            now += gap
            if join.buffer.can_seal:
                join.buffer.seal_and_compact()
            watermark.observe_record(now + clock_error)
            join.begin_record(now + clock_error, watermark.time)
            reference.begin_record(now + clock_error)
            for is_label, row_index in entries:
                if is_label:
                    join.add_label(str(row_index), row_index % 3 == 0)
                    reference.add_label(str(row_index), row_index % 3 == 0)
                else:
                    join.add_row(StoredRow(str(row_index), b'{"x": %d}' % row_index))
                    reference.add_row(str(row_index))
            while released := join.scheduler.pop_row(is_model_trained=False):
                assert (released.row.id, released.label) == reference.pop_row()
                assert released.row.features == b'{"x": %s}' % released.row.id.encode()
            assert reference.pop_row() is None
            assert join.count_entries()["early"] == len(reference.early_labels)
            assert join.count_entries()["waiting"] == sum(row.label is None for row in reference.rows)
            if is_restarted:
                saved_join = msgspec.json.decode(msgspec.json.encode(join.export_state()), type=SavedJoin)
                join = LabelJoin(join_settings, blob_store, saved_join)


@settings(max_examples=15)
@given(st.randoms(use_true_random=True), st.sampled_from([0.02, 0.3]))
def test_compaction_keeps_every_waiting_row_and_bounds_storage(rng, waiting_fraction):
    with create_small_blob_store() as (blob_store, directory), patch.object(buffer, "RETAINED_ROWS", 10):
        join_buffer = buffer.JoinBuffer(blob_store, 10_000, 1 << 30)
        waiting = {}
        for row_index in range(600):
            join_buffer.begin_record(row_index)
            key = key_index.hash_id(str(row_index))
            slot = join_buffer.append_row(key, row_index, WAITING, StoredRow(str(row_index), b"{}"))
            if rng.random() < waiting_fraction:
                waiting[key] = row_index
            else:
                join_buffer.set_state(slot, rng.choice([LEARNED, DELETED]))
            if join_buffer.can_seal:
                join_buffer.seal_and_compact()
        for key, row_index in waiting.items():
            slot = join_buffer.find_key(key)
            assert (slot.state, slot.fingerprint, join_buffer.read_row(slot).id) == (WAITING, row_index, str(row_index))
        assert [slot.sequence for slot in join_buffer.iter_slots(WAITING)] == list(waiting.values())
        assert sum(join_buffer.state_counts) <= 2 * len(waiting) + 30
        blob_store.delete_unused(set())
        digests = {digest for saved in join_buffer.export_state().segments for digest in saved.digests}
        assert {file.name for file in directory.iterdir()} == digests
