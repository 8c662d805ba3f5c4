"""The rows of the label join in order of arrival: their features on disk, and about 30 bytes each in memory."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator

import msgspec
import numpy as np

from liquid_service.errors import UnavailableError
from liquid_service.join import key_index
from liquid_service.join.key_index import KeyIndex
from liquid_service.join.segment import (
    BLOCK_ROWS,
    DELETED,
    IS_LIVE,
    STATE_COUNT,
    BufferSegment,
    SavedSegment,
    StoredRow,
    decode_block,
)
from liquid_service.join.watermark import LAG_RECORDS
from liquid_service.log.blob_store import BlobStore

SEGMENT_BYTES = 1 << 20
RETAINED_ROWS = 1_000_000
"""A learned row is kept until this many rows have followed it, to recognize redeliveries and learn corrections."""
_MAX_REWRITES = 8
"""The maximum number of segments that one compaction rewrites, which bounds its pause."""
_MAX_STALE_KEY_FRACTION = 0.25


class RowSlot(msgspec.Struct, gc=False):
    """Where a row is stored. It is valid until the buffer's next compaction."""

    segment: BufferSegment
    index: int
    sequence: int

    @property
    def state(self) -> int:
        return self.segment.states[self.index]

    @property
    def time(self) -> float:
        return self.segment.times[self.index]

    @property
    def fingerprint(self) -> int:
        return self.segment.fingerprints[self.index]

    @property
    def label_index(self) -> int:
        return self.segment.label_indices[self.index]

    @property
    def reference(self) -> bytes:
        return self.segment.get_reference(self.index)


class SavedBuffer(msgspec.Struct):
    segments: list[SavedSegment] = []
    next_sequence: int = 0
    untimed_starts: list[int] = []


class JoinBuffer:
    """An append-only sequence of rows whose states and labels can change, with lookup by key.

    Full segments are written once, as blobs. A snapshot holds only their digests, the states and labels, and the
    segments that are still open. The layout depends on the records alone, never on when snapshots are taken.

    Parameters
    ----------
    blobs
        Where sealed segments are stored.
    max_rows, max_bytes
        The capacity. The caller deletes the rows before `get_overflow_end()` to stay within it.
    """

    def __init__(self, blobs: BlobStore, max_rows: int, max_bytes: int) -> None:
        self._blobs = blobs
        self._max_bytes = max_bytes
        self._max_rows = max_rows + RETAINED_ROWS
        self._segment_bytes = min(SEGMENT_BYTES, max_bytes // 8)
        self._segments: list[BufferSegment] = []
        self._first_sequences: list[int] = []
        self._open_segments: deque[BufferSegment] = deque()
        self._key_index = KeyIndex()
        self._next_sequence = 0
        self._untimed_starts: list[int] = []
        """The first sequence number of each record whose rows have no event time yet."""
        self._search_starts = [0] * STATE_COUNT
        """For each state, a sequence number that no row in that state precedes."""
        self._cached_blocks: tuple[BufferSegment | None, list[bytes]] = None, []
        self._cached_rows: tuple[int, list[StoredRow]] = -1, []
        self._row_count = 0
        self._size_bytes = 0
        self.state_counts = [0] * STATE_COUNT
        """The number of rows in each state."""

    # Rows

    def begin_record(self, watermark: float) -> None:
        """Start a record. The rows of the record that the watermark has just reached get it as their event time."""
        starts = self._untimed_starts
        starts.append(self._next_sequence)
        if len(starts) <= LAG_RECORDS:
            return
        start = starts.pop(0)
        stop = starts[0]
        if start < stop:
            for segment in self._open_segments:
                for index in range(segment.find_index(start), min(segment.find_index(stop), len(segment.states))):
                    segment.times[index] = watermark
                    segment.cached_state = None

    def append_row(self, key: int, fingerprint: int, state: int, row: StoredRow, time: float = math.inf) -> RowSlot:
        """Add a row, which replaces any other with its key in lookups."""
        sequence = self._next_sequence
        self._next_sequence += 1
        if not self._open_segments or self._open_segments[-1].size_bytes >= self._segment_bytes:
            self._open_segments.append(BufferSegment())
            self._segments.append(self._open_segments[-1])
            self._first_sequences.append(sequence)
        segment = self._open_segments[-1]
        segment.append_row(sequence, key, time, fingerprint, state, row)
        self._key_index.add_key(key, sequence)
        self.state_counts[state] += 1
        self._row_count += 1
        self._size_bytes += row.size_bytes
        return RowSlot(segment, len(segment.states) - 1, sequence)

    def set_state(self, slot: RowSlot, state: int) -> None:
        segment = slot.segment
        previous_state = segment.states[slot.index]
        segment.states[slot.index] = state
        if IS_LIVE[state] != IS_LIVE[previous_state]:
            segment.live_count += 1 if IS_LIVE[state] else -1
        segment.cached_state = None
        self.state_counts[previous_state] -= 1
        self.state_counts[state] += 1
        if slot.sequence < self._search_starts[state]:
            self._search_starts[state] = slot.sequence

    def find_key(self, key: int) -> RowSlot | None:
        sequence = self._key_index.get_sequence(key)
        return None if sequence is None else self.find_sequence(sequence)

    def find_sequence(self, sequence: int) -> RowSlot | None:
        """Return the row with this sequence number, unless it has been deleted."""
        segment_index = bisect_right(self._first_sequences, sequence) - 1
        if segment_index < 0:
            return None
        segment = self._segments[segment_index]
        index = segment.find_index(sequence)
        if index < len(segment.states) and segment.sequences[index] == sequence and segment.states[index] != DELETED:
            return RowSlot(segment, index, sequence)
        return None

    def find_oldest(self, state: int) -> RowSlot | None:
        if not self.state_counts[state]:
            return None
        slot = next(self.iter_slots(state))
        self._search_starts[state] = slot.sequence
        return slot

    def iter_slots(self, state: int) -> Iterator[RowSlot]:
        """Yield the rows in a state, oldest first."""
        start = self._search_starts[state]
        first_segment_index = max(bisect_right(self._first_sequences, start) - 1, 0)
        for segment_index in range(first_segment_index, len(self._segments)):
            segment = self._segments[segment_index]
            index = segment.states.find(state, segment.find_index(start))
            while index >= 0:
                yield RowSlot(segment, index, segment.sequences[index])
                index = segment.states.find(state, index + 1)

    def read_row(self, slot: RowSlot) -> StoredRow:
        """Raise `UnavailableError` if the row's blob is missing or damaged."""
        segment = slot.segment
        if not segment.digests:
            return segment.rows[slot.index]
        block_index, index = divmod(slot.index, BLOCK_ROWS)
        if self._cached_blocks[0] is not segment:
            self._cached_blocks = segment, segment.read_content(self._blobs).blocks
            self._cached_rows = -1, []
        if self._cached_rows[0] != block_index:
            self._cached_rows = block_index, decode_block(self._cached_blocks[1][block_index])
        return self._cached_rows[1][index]

    def erase_rows(self, reference_prefix: bytes) -> int:
        """Delete the rows whose reference has this prefix, and remove their content from disk. Return their number."""
        erased_count = 0
        for segment in self._segments:
            if reference_prefix not in segment.references:
                continue
            slots = [RowSlot(segment, index, sequence) for index, sequence in enumerate(segment.sequences)]
            rows = list(map(self.read_row, slots))
            erased_slots = [slot for slot in slots if slot.reference.startswith(reference_prefix)]
            erased_count += len(erased_slots)
            for slot in erased_slots:
                self.set_state(slot, DELETED)
                segment.clear_reference(slot.index)
                rows[slot.index] = StoredRow()
            self._size_bytes -= segment.size_bytes
            segment.replace_rows(rows, self._blobs)
            self._size_bytes += segment.size_bytes
            self._cached_blocks = None, []
        return erased_count

    # Segments

    def get_overflow_end(self) -> int:
        """Return 0 within capacity, and otherwise the sequence number that follows the oldest segment."""
        if (self._size_bytes > self._max_bytes or self._row_count > self._max_rows) and self._segments:
            return self._segments[0].sequences[-1] + 1
        return 0

    def drop_oldest_segment(self) -> None:
        if not self._segments[0].digests:
            self._open_segments.popleft()
        self._uncount_segment(self._segments.pop(0))
        del self._first_sequences[0]

    @property
    def can_seal(self) -> bool:
        """Whether a segment is full and all its rows have their event time."""
        return len(self._open_segments) > 1 and self._open_segments[0].times[-1] < math.inf

    def seal_and_compact(self) -> None:
        """Move full segments to disk, and reclaim the space of old rows that are no longer needed."""
        while self.can_seal:
            self._open_segments.popleft().seal_to_blobs(self._blobs)
        self._compact_segments()
        if len(self._key_index) > (1 + _MAX_STALE_KEY_FRACTION) * self._row_count + key_index.MAX_RECENT_KEYS:
            self._rebuild_index()

    def _count_old_segments(self) -> int:
        """Count the sealed segments that precede the rows which are retained in any state."""
        old_count = len(self._segments)
        row_count = 0
        size_bytes = 0
        while old_count and row_count < RETAINED_ROWS and size_bytes < self._max_bytes // 4:
            old_count -= 1
            row_count += len(self._segments[old_count].states)
            size_bytes += self._segments[old_count].size_bytes
        return min(old_count, len(self._segments) - len(self._open_segments))

    def _compact_segments(self) -> None:
        """Rewrite old segments that are less than half live, and merge small neighbours of similar size."""
        old_count = self._count_old_segments()
        compacted: list[BufferSegment] = []
        rewrite_count = 0
        for segment_index, segment in enumerate(self._segments):
            is_old = segment_index < old_count
            if segment.digests and not segment.live_count and (is_old or not any(segment.states)):
                self._uncount_segment(segment)
                continue
            if is_old and rewrite_count < _MAX_REWRITES:
                sources = [segment]
                merged_bytes = segment.size_bytes * segment.live_count // len(segment.states)
                while compacted and compacted[-1].size_bytes <= min(
                    2 * merged_bytes, self._segment_bytes - merged_bytes
                ):
                    merged_bytes += compacted[-1].size_bytes
                    sources.insert(0, compacted.pop())
                if len(sources) > 1 or 2 * segment.live_count < len(segment.states):
                    segment = self._rewrite_live_rows(sources)
                    rewrite_count += 1
            compacted.append(segment)
        self._segments = compacted
        self._first_sequences = [segment.sequences[0] for segment in compacted]

    def _rewrite_live_rows(self, sources: list[BufferSegment]) -> BufferSegment:
        target = BufferSegment()
        for source in sources:
            keys = source.read_keys(self._blobs)
            for index, state in enumerate(source.states):
                if IS_LIVE[state]:
                    slot = RowSlot(source, index, source.sequences[index])
                    row = self.read_row(slot)
                    target.append_row(slot.sequence, keys[index], slot.time, slot.fingerprint, state, row)
                    target.set_label(len(target.states) - 1, slot.label_index, source.get_weight(index))
                    target.set_last_reference(slot.reference)
            self._uncount_segment(source)
        target.seal_to_blobs(self._blobs)
        self._count_segment(target)
        return target

    def _count_segment(self, segment: BufferSegment, sign: int = 1) -> None:
        self._row_count += sign * len(segment.states)
        self._size_bytes += sign * segment.size_bytes
        for state in range(STATE_COUNT):
            self.state_counts[state] += sign * segment.states.count(state)

    def _uncount_segment(self, segment: BufferSegment) -> None:
        self._count_segment(segment, -1)
        self._blobs.unpin_blobs(segment.digests)

    def _rebuild_index(self) -> None:
        self._key_index = KeyIndex()
        keys = []
        sequences = []
        for segment in self._segments:
            is_present = np.array(segment.states) != DELETED
            keys.append(np.array(segment.read_keys(self._blobs))[is_present])
            sequences.append(np.array(segment.sequences, np.int64)[is_present])
            if sum(map(len, keys)) >= 4 * key_index.MAX_RECENT_KEYS or segment is self._segments[-1]:
                self._key_index.merge_keys(np.concatenate(keys), np.concatenate(sequences))
                keys.clear()
                sequences.clear()

    # Snapshots

    def export_state(self) -> SavedBuffer:
        segments = [segment.export_state() for segment in self._segments]
        return SavedBuffer(segments, self._next_sequence, list(self._untimed_starts))

    def load_state(self, saved: SavedBuffer) -> bool:
        """Fill an empty buffer. Return False if some segments were left out because their blobs are unreadable."""
        self._next_sequence = saved.next_sequence
        self._untimed_starts = list(saved.untimed_starts)
        for saved_segment in saved.segments:
            try:
                segment = BufferSegment.from_state(saved_segment, self._blobs)
            except UnavailableError:
                continue
            self._segments.append(segment)
            self._first_sequences.append(segment.sequences[0])
            self._count_segment(segment)
            if not segment.digests:
                self._open_segments.append(segment)
        self._rebuild_index()
        return len(self._segments) == len(saved.segments)
