"""Save the window aggregates incrementally, as a log of the records that have changed.

The log is cleaned as in a log-structured file system (Rosenblum and Ousterhout, 1992): the oldest segment is dropped,
and those of its records that are still current are written again. The bytes written are therefore proportional to the
number of entities that changed, and not to the number that exist.
"""

import uuid
from typing import Self

import msgspec
import numpy as np

from liquid_service.errors import UnavailableError
from liquid_service.log.blob_store import BlobStore
from liquid_stream import WindowAggregates
from liquid_stream.aggregates.table import MODIFIED
from liquid_stream.snapshot import pack_snapshot, unpack_snapshot

SEGMENT_BYTES = 850_000
"""The size of a segment before compression. It leaves a margin below `MAX_BLOB_BYTES`."""
MAX_STORED_COPIES = 2
"""Cleaning runs while the segments hold more than this many records per entity."""
CLEANED_PER_NEW_SEGMENT = 2

_SEGMENT_PREFIX = b"entities"
"""Distinguishes the blob of a segment from those of the label join."""


class RecordSegment(msgspec.Struct, array_like=True, frozen=True):
    """A blob of records. A record in it is current if the table has this `version` for its slot."""

    version: int
    record_count: int
    digest: str


class SavedAggregates(msgspec.Struct):
    """The aggregates in a snapshot.

    Attributes
    ----------
    lineage
        Two snapshots with the same lineage are from one uninterrupted run, so the later one extends the earlier one.
    segments
        Oldest first.
    tail
        The metadata, and the changed records that do not yet fill a segment.
    """

    lineage: str
    segments: list[RecordSegment]
    tail: bytes


class AggregateStore:
    """Holds `aggregates`, and tracks which of their records are in which segment."""

    def __init__(self, aggregates: WindowAggregates) -> None:
        self.aggregates = aggregates
        self._segments: list[RecordSegment] = []
        self._lineage = uuid.uuid4().hex

    @property
    def _latest_version(self) -> int:
        return self._segments[-1].version if self._segments else MODIFIED

    # Writing

    def export_state(self, blobs: BlobStore) -> SavedAggregates:
        """Write the changed records to `blobs`, and return what a snapshot must hold."""
        new_segment_count = self._write_segments(blobs)
        if self._drop_oldest_segments(blobs, CLEANED_PER_NEW_SEGMENT * new_segment_count):
            self._write_segments(blobs)
        records = self.aggregates.table.export_records(np.flatnonzero(self._get_versions() == MODIFIED))
        tail = pack_snapshot({"metadata": self.aggregates.get_metadata(), "records": records}, {})
        return SavedAggregates(self._lineage, list(self._segments), tail)

    def _get_versions(self) -> np.ndarray:
        table = self.aggregates.table
        return table.versions[: table.entity_count]

    def _write_segments(self, blobs: BlobStore) -> int:
        """Write as many full segments as the changed records fill, and return their number."""
        table = self.aggregates.table
        changed_slots = np.flatnonzero(self._get_versions() == MODIFIED)
        record_count = SEGMENT_BYTES // table.record_bytes
        segment_count = len(changed_slots) // record_count
        for slots in changed_slots[: segment_count * record_count].reshape(segment_count, record_count):
            version = self._latest_version + 1
            # With the version, no two segments share a blob, which the first of them to be dropped would unpin.
            digest = blobs.add_blob(_SEGMENT_PREFIX + pack_snapshot(table.export_records(slots), {"version": version}))
            self._segments.append(RecordSegment(version, record_count, digest))
            table.versions[slots] = version
        return segment_count

    def _drop_oldest_segments(self, blobs: BlobStore, max_count: int) -> bool:
        """Drop up to `max_count` segments, and mark their current records as changed. Return whether there were any."""
        excess_count = sum(segment.record_count for segment in self._segments)
        excess_count -= MAX_STORED_COPIES * self.aggregates.entity_count
        dropped_segments: list[RecordSegment] = []
        while excess_count > 0 and len(dropped_segments) < max_count:
            dropped_segments.append(self._segments.pop(0))
            excess_count -= dropped_segments[-1].record_count
        if dropped_segments:
            versions = self._get_versions()
            versions[versions <= dropped_segments[-1].version] = MODIFIED
            blobs.unpin_blobs(segment.digest for segment in dropped_segments)
        return bool(dropped_segments)

    # Reading

    @classmethod
    def load_for_training(cls, saved: SavedAggregates, blobs: BlobStore) -> tuple[Self, bool]:
        """Return a store with a new lineage, and whether it is complete. It omits the segments that are unreadable."""
        tail = unpack_snapshot(saved.tail)
        store = cls(WindowAggregates.from_metadata(tail["metadata"]))
        for segment in saved.segments:
            try:
                store._import_segment(segment, blobs)
            except UnavailableError:
                continue
            blobs.pin_blobs([segment.digest])
        store.aggregates.import_records(tail["records"])
        return store, len(store._segments) == len(saved.segments)

    @classmethod
    def load_for_serving(cls, saved: SavedAggregates, blobs: BlobStore, previous: Self | None = None) -> Self:
        """Return a store to read from. Raise `UnavailableError` if a segment is missing or damaged.

        If `saved` extends the snapshot of `previous`, that store is updated in place with the new segments only.
        """
        tail = unpack_snapshot(saved.tail)
        if previous and previous._lineage == saved.lineage:
            store = previous
            store.aggregates.set_metadata(tail["metadata"])
        else:
            store = cls(WindowAggregates.from_metadata(tail["metadata"]))
            store._lineage = saved.lineage
        for segment in saved.segments:
            if segment.version > store._latest_version:
                store._import_segment(segment, blobs)
        store._segments = saved.segments.copy()
        store.aggregates.import_records(tail["records"])
        return store

    def _import_segment(self, segment: RecordSegment, blobs: BlobStore) -> None:
        records = unpack_snapshot(blobs.read_blob(segment.digest).removeprefix(_SEGMENT_PREFIX))
        self.aggregates.import_records(records, segment.version)
        self._segments.append(segment)


def is_record_segment(blob: bytes) -> bool:
    return blob.startswith(_SEGMENT_PREFIX)
