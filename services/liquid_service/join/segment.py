"""A run of consecutive rows of the join buffer, and its stored form."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from compression import zstd
from itertools import batched
from typing import Self

import msgspec

from liquid_service.log.blob_store import MAX_BLOB_BYTES, BlobStore
from liquid_service.messages import Label

# The states of a row. Snapshots store these numbers.
DELETED = 0
WAITING = 1
"""It has no label, and the rows after it wait for it."""
BYPASSED = 2
"""It has no label, but the rows after it no longer wait for it. It never takes the default label."""
LABELLED = 3
"""It has a label, and waits to be released in event order."""
OVERDUE = 4
"""It got a label or a correction after its position in event order was passed."""
LEARNED = 5
DEFAULTED = 6
"""It was learned with the default label."""
EARLY = 7
"""A label whose row has not arrived."""
STATE_COUNT = 8
IS_LIVE = tuple(state not in (DELETED, LEARNED) for state in range(STATE_COUNT))
"""For each state, whether a row in it survives compaction."""

BLOCK_ROWS = 64
"""Rows are compressed in blocks of this many, so that reading one row is cheap."""
ROW_OVERHEAD_BYTES = 64


class StoredRow(msgspec.Struct, array_like=True, gc=False):
    """An event with the prediction that it got. `features` is JSON, and empty if only the id is remembered."""

    id: str = ""
    features: bytes = b""
    partition_key: str = ""
    offset: int = 0
    prediction: Label | None = None
    probabilities: tuple[float, ...] | None = None
    """None if no trained model predicted the row, and empty if the classes were too many to store."""
    aggregates: bytes = b""
    """The row's window aggregates, as float32 values in the order of their names."""

    @property
    def size_bytes(self) -> int:
        return len(self.id) + len(self.features) + len(self.aggregates) + ROW_OVERHEAD_BYTES


class SegmentContent(msgspec.Struct):
    """The part of a segment that no longer changes once it is sealed. The first four fields are packed arrays."""

    sequences: bytes
    keys: bytes
    times: bytes
    fingerprints: bytes
    blocks: list[bytes]
    references: bytes = b""
    reference_bytes: int = 0


class SavedSegment(msgspec.Struct):
    """A segment in a snapshot. Its content is in the blobs `digests` if it is sealed, and in `content` otherwise."""

    digests: list[str]
    content: bytes
    size: int
    states: bytes
    label_indices: bytes
    weights: bytes


_decode_content = msgspec.msgpack.Decoder(SegmentContent).decode
_decode_rows = msgspec.msgpack.Decoder(list[StoredRow]).decode


def decode_block(block: bytes) -> list[StoredRow]:
    return _decode_rows(zstd.decompress(block))


class BufferSegment:
    """Parallel arrays with an entry for each row. Sealing moves `keys` and `rows` from memory to blobs.

    Attributes
    ----------
    sequences
        Each row's position in the order of arrival, ascending.
    times
        Event times in seconds; infinite until the watermark has passed the row's record.
    fingerprints
        A checksum of each row's features, which distinguishes a redelivery from a reused id.
    weights
        Sample weights, with NaN for none. Empty until a row of the segment has one.
    references
        `reference_bytes` for each row up to the last one that has a reference to its aggregates or key. Zeros for none.
    """

    def __init__(self) -> None:
        self.sequences: array[int] | range = array("q")
        self.keys = array("Q")
        self.times = array("d")
        self.fingerprints = array("I")
        self.states = bytearray()
        self.label_indices = array("H")
        self.weights = array("d")
        self.references = bytearray()
        self.reference_bytes = 0
        self.rows: list[StoredRow] = []
        self.digests: list[str] = []
        self.size_bytes = 0
        self.live_count = 0
        self.cached_state: SavedSegment | None = None
        """The result of `export_state`, until the segment changes."""

    def append_row(self, sequence: int, key: int, time: float, fingerprint: int, state: int, row: StoredRow) -> None:
        assert isinstance(self.sequences, array)
        self.sequences.append(sequence)
        self.keys.append(key)
        self.times.append(time)
        self.fingerprints.append(fingerprint)
        self.states.append(state)
        self.label_indices.append(0)
        self.rows.append(row)
        self.size_bytes += row.size_bytes
        if IS_LIVE[state]:
            self.live_count += 1
        self.cached_state = None

    def find_index(self, sequence: int) -> int:
        """Return the index of the first row at or after `sequence`, or at least the row count if there is none."""
        sequences = self.sequences
        if sequences[-1] - sequences[0] == len(sequences) - 1:
            return max(sequence - sequences[0], 0)
        return bisect_left(sequences, sequence)

    def get_weight(self, index: int) -> float | None:
        return self.weights[index] if index < len(self.weights) and not math.isnan(self.weights[index]) else None

    def set_label(self, index: int, label_index: int, weight: float | None) -> None:
        self.label_indices[index] = label_index
        if weight is not None or self.weights:
            self.weights.extend([math.nan] * (len(self.states) - len(self.weights)))
            self.weights[index] = math.nan if weight is None else weight
        self.cached_state = None

    def get_reference(self, index: int) -> bytes:
        """Return the reference of a row, which is empty if it has none."""
        reference = self.references[index * self.reference_bytes : (index + 1) * self.reference_bytes]
        return bytes(reference) if any(reference) else b""

    def set_last_reference(self, reference: bytes) -> None:
        """Store the reference of the row that was appended last, unless it is empty."""
        if reference:
            if len(reference) > self.reference_bytes:
                self._widen_references(len(reference))
            offset = (len(self.states) - 1) * self.reference_bytes
            self.references += bytes(offset - len(self.references)) + reference.ljust(self.reference_bytes, b"\0")

    def _widen_references(self, reference_bytes: int) -> None:
        """Pad the references with zeros. With keys, they grow when window aggregates are first configured."""
        references = map(self.get_reference, range(len(self.states) - 1))
        self.references = bytearray().join(reference.ljust(reference_bytes, b"\0") for reference in references)
        self.reference_bytes = reference_bytes

    def clear_reference(self, index: int) -> None:
        start = index * self.reference_bytes
        self.references[start : start + self.reference_bytes] = bytes(self.reference_bytes)

    def replace_rows(self, rows: list[StoredRow], blobs: BlobStore) -> None:
        """Replace the content of every row. A sealed segment gets new blobs."""
        self.keys = self.read_keys(blobs)
        self.rows = rows
        self.size_bytes = sum(row.size_bytes for row in rows)
        self.cached_state = None
        if self.digests:
            blobs.unpin_blobs(self.digests)
            self.seal_to_blobs(blobs)

    def seal_to_blobs(self, blobs: BlobStore) -> None:
        content = self._encode_content()
        starts = range(0, len(content), MAX_BLOB_BYTES)
        self.digests = [blobs.add_blob(content[start : start + MAX_BLOB_BYTES]) for start in starts]
        self._release_content()

    def _release_content(self) -> None:
        self.keys = array("Q")
        self.rows = []
        self.cached_state = None
        first = self.sequences[0]
        last = self.sequences[-1]
        if last - first == len(self.sequences) - 1:
            self.sequences = range(first, last + 1)

    def _encode_content(self) -> bytes:
        arrays: Sequence[array] = array("q", self.sequences), self.keys, self.times, self.fingerprints
        sequences, keys, times, fingerprints = (zstd.compress(values.tobytes(), 1) for values in arrays)
        blocks = [
            zstd.compress(msgspec.msgpack.encode(rows), 1) for rows in batched(self.rows, BLOCK_ROWS, strict=False)
        ]
        references = zstd.compress(self.references, 1) if self.references else b""
        return msgspec.msgpack.encode(
            SegmentContent(sequences, keys, times, fingerprints, blocks, references, self.reference_bytes)
        )

    def read_content(self, blobs: BlobStore) -> SegmentContent:
        """Read a sealed segment's content. Raise `UnavailableError` if a blob is missing or damaged."""
        return _decode_content(b"".join(map(blobs.read_blob, self.digests)))

    def read_keys(self, blobs: BlobStore) -> array[int]:
        return array("Q", zstd.decompress(self.read_content(blobs).keys)) if self.digests else self.keys

    def export_state(self) -> SavedSegment:
        if self.cached_state is None:
            content = b"" if self.digests else self._encode_content()
            arrays = self.states, self.label_indices, self.weights
            states, label_indices, weights = (zstd.compress(bytes(values), 1) for values in arrays)
            self.cached_state = SavedSegment(self.digests, content, self.size_bytes, states, label_indices, weights)
        return self.cached_state

    @classmethod
    def from_state(cls, saved: SavedSegment, blobs: BlobStore) -> Self:
        """Raise `UnavailableError` if a blob is missing or damaged."""
        segment = cls()
        segment.digests = saved.digests
        content = segment.read_content(blobs) if saved.digests else _decode_content(saved.content)
        segment.sequences = array("q", zstd.decompress(content.sequences))
        segment.times.frombytes(zstd.decompress(content.times))
        segment.fingerprints.frombytes(zstd.decompress(content.fingerprints))
        segment.states = bytearray(zstd.decompress(saved.states))
        segment.label_indices.frombytes(zstd.decompress(saved.label_indices))
        segment.weights.frombytes(zstd.decompress(saved.weights))
        if content.references:
            segment.references = bytearray(zstd.decompress(content.references))
            segment.reference_bytes = content.reference_bytes
        segment.size_bytes = saved.size
        segment.live_count = sum(segment.states.count(state) for state in range(STATE_COUNT) if IS_LIVE[state])
        if saved.digests:
            blobs.pin_blobs(saved.digests)
            segment._release_content()
            segment.cached_state = saved
        else:
            segment.keys.frombytes(zstd.decompress(content.keys))
            segment.rows = [row for block in content.blocks for row in decode_block(block)]
        return segment
