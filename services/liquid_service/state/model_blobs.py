"""The blobs that hold the models of the keys."""

from collections.abc import Iterable

from liquid_service.log.blob_store import BlobStore

_MODEL_PREFIX = b"models"
"""Distinguishes these blobs from those of the label join."""


class ModelBlobStore:
    """The library's `BlobStore` on top of the service's.

    Attributes
    ----------
    digests
        The blobs of the state that was last written or loaded. A snapshot refers to them, or they are pinned.
    """

    def __init__(self, blobs: BlobStore, pins_blobs: bool = True) -> None:
        self.blobs = blobs
        self._add_blob = blobs.add_blob if pins_blobs else blobs.write_blob
        self.digests: set[str] = set()

    def add_blob(self, data: bytes) -> str:
        return self._add_blob(_MODEL_PREFIX + data)

    def has_blob(self, digest: str) -> bool:
        return digest in self.digests

    def read_blob(self, digest: str) -> bytes:
        return self.blobs.read_blob(digest).removeprefix(_MODEL_PREFIX)

    def verify_blobs(self, digests: Iterable[str]) -> None:
        """Raise `UnavailableError` if a blob that the last state did not have is missing or damaged."""
        for digest in set(digests) - self.digests:
            self.blobs.read_blob(digest)

    def replace_digests(self, digests: set[str]) -> None:
        """Record the blobs of the state that was just written, and unpin those that only the previous one needed."""
        self.blobs.unpin_blobs(self.digests - digests)
        self.digests = digests


def is_model_blob(blob: bytes) -> bool:
    return blob.startswith(_MODEL_PREFIX)
