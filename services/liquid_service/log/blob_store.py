"""Immutable files named by their digest. Snapshots refer to them, so that waiting rows are written only once."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from liquid_service.errors import UnavailableError
from liquid_stream.snapshot import write_atomically

MAX_BLOB_BYTES = 900_000
"""Below a broker's default message size limit."""


def compute_digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


class BlobStore:
    """A directory of blobs. A pinned blob is in use by state that no snapshot holds yet, and is never deleted.

    A blob whose write fails stays in memory until `sync_blobs` succeeds. All methods are thread-safe.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._pinned_digests: set[str] = set()
        self._unwritten_blobs: dict[str, bytes] = {}

    def add_blob(self, data: bytes) -> str:
        """Store and pin `data`, replacing a damaged copy, and return its digest."""
        return self.write_blob(data, is_pinned=True)

    def write_blob(self, data: bytes, is_pinned: bool = False) -> str:
        """Like `add_blob`, but by default the next `delete_unused` may delete the blob."""
        digest = compute_digest(data)
        if is_pinned:
            self.pin_blobs([digest])
        with suppress(UnavailableError):
            self.read_blob(digest)
            return digest
        try:
            write_atomically(self._directory / digest, data)
        except OSError:
            self._unwritten_blobs[digest] = data
        return digest

    def read_blob(self, digest: str) -> bytes:
        """Raise `UnavailableError` if the blob is missing or damaged."""
        with suppress(OSError):
            data = self._unwritten_blobs.get(digest) or (self._directory / digest).read_bytes()
            if compute_digest(data) == digest:
                return data
        raise UnavailableError(f"the file {self._directory / digest} is missing or damaged")

    def sync_blobs(self) -> None:
        """Write the blobs that are only in memory, or raise OSError."""
        for digest, data in self._unwritten_blobs.copy().items():
            write_atomically(self._directory / digest, data)
            del self._unwritten_blobs[digest]

    def pin_blobs(self, digests: Iterable[str]) -> None:
        with self._lock:
            self._pinned_digests.update(digests)

    def unpin_blobs(self, digests: Iterable[str] | None = None) -> None:
        """Unpin `digests`, or by default every blob."""
        with self._lock:
            if digests is None:
                self._pinned_digests.clear()
            else:
                self._pinned_digests.difference_update(digests)

    def delete_unused(self, referenced_digests: set[str]) -> None:
        """Delete every blob that is neither pinned nor in `referenced_digests`."""
        with self._lock:
            used_digests = referenced_digests | self._pinned_digests
            for path in self._directory.glob("[0-9a-f]" * 32):
                if path.name not in used_digests:
                    path.unlink()


class MemoryBlobStore(BlobStore):
    """Holds the blobs that are read from Kafka in memory, until they are unpinned."""

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}

    def add_blob(self, data: bytes) -> str:
        digest = compute_digest(data)
        self._blobs[digest] = data
        return digest

    def has_blob(self, digest: str) -> bool:
        return digest in self._blobs

    def read_blob(self, digest: str) -> bytes:
        if digest not in self._blobs:
            raise UnavailableError(f"the blob {digest} has not been read from Kafka")
        return self._blobs[digest]

    def pin_blobs(self, digests: Iterable[str]) -> None:
        """Do nothing, since every blob in memory is pinned."""

    def unpin_blobs(self, digests: Iterable[str] | None = None) -> None:
        for digest in list(self._blobs if digests is None else digests):
            self._blobs.pop(digest, None)
