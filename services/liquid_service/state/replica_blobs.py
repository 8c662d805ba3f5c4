"""The blobs of a replica, which has no state directory."""

import tempfile
from pathlib import Path

from liquid_service.log.blob_store import BlobStore, MemoryBlobStore, compute_digest
from liquid_service.state.aggregate_store import is_record_segment
from liquid_service.state.model_blobs import is_model_blob


class ReplicaBlobStore(MemoryBlobStore):
    """Holds the segments of the window aggregates in memory until they are unpinned, and discards all other blobs."""

    def add_blob(self, data: bytes) -> str:
        return super().add_blob(data) if is_record_segment(data) else compute_digest(data)


class KeyedReplicaBlobStore(BlobStore):
    """Holds the keys' models and aggregates in a temporary directory until `close`, and discards all other blobs."""

    def __init__(self) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="liquid-models-")
        super().__init__(Path(self._temporary_directory.name))

    def add_blob(self, data: bytes) -> str:
        return super().add_blob(data) if is_model_blob(data) or is_record_segment(data) else compute_digest(data)

    def close(self) -> None:
        self._temporary_directory.cleanup()
