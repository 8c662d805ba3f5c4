"""Content-addressed storage of byte strings."""

import dataclasses
import os
from collections.abc import Callable, Collection
from hashlib import blake2b
from pathlib import Path
from typing import Any, Protocol, Self

from ..errors import SnapshotError
from ..snapshot import write_atomically
from .spill import InMemoryBytes

MAX_BLOB_BYTES = 900_000
"""Below the default message size limit of a Kafka broker."""
_DIGEST_BYTES = 16
_DIGEST_PATTERN = "[0-9a-f]" * (2 * _DIGEST_BYTES)

type Digests = tuple[str, ...]
"""The digests of the consecutive chunks of one byte string."""


class BlobStore(Protocol):
    """Immutable byte strings of at most `MAX_BLOB_BYTES`, each identified by a digest of its content."""

    def add_blob(self, data: bytes) -> str:
        """Store `data` and return its digest."""

    def has_blob(self, digest: str) -> bool:
        """Return whether the blob is stored. If so, a new manifest refers to it without adding it again."""

    def read_blob(self, digest: str) -> bytes:
        """Return the blob, or raise if it is missing or damaged. Any thread may call this."""


class DirectoryBlobStore:
    """A `BlobStore` with one file per blob. It creates `directory` when it adds the first one."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)

    def add_blob(self, data: bytes) -> str:
        digest = _compute_digest(data)
        try:
            self.read_blob(digest)
        except SnapshotError:
            self._directory.mkdir(parents=True, exist_ok=True)
            write_atomically(self._get_path(digest), data)
        return digest

    def has_blob(self, digest: str) -> bool:
        return self._get_path(digest).exists()

    def read_blob(self, digest: str) -> bytes:
        path = self._get_path(digest)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise SnapshotError(f"the blob {path} is missing") from None
        if _compute_digest(data) != digest:
            raise SnapshotError(f"the blob {path} is damaged: its content does not match its name")
        return data

    def delete_unused(self, referenced_digests: Collection[str]) -> None:
        """Delete every blob that is not in `referenced_digests`."""
        for path in self._directory.glob(_DIGEST_PATTERN):
            if path.name not in referenced_digests:
                path.unlink()

    def _get_path(self, digest: str) -> Path:
        if not (digest.isascii() and digest.isalnum()):
            raise SnapshotError(f"{digest!r} is not the digest of a blob")
        return self._directory / digest


@dataclasses.dataclass(frozen=True)
class BlobReference:
    """A byte string in a store. References with the same digests are equal."""

    store: BlobStore = dataclasses.field(compare=False)
    digests: Digests

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemoryBytes, (self.read_bytes(),)

    def read_bytes(self) -> bytes:
        return b"".join(map(self.store.read_blob, self.digests))


def write_chunks(store: BlobStore, data: bytes) -> Digests:
    return tuple(store.add_blob(data[start : start + MAX_BLOB_BYTES]) for start in range(0, len(data), MAX_BLOB_BYTES))


def write_if_absent(store: BlobStore, digests: Digests | None, serialize: Callable[[], bytes]) -> Digests:
    """Return `digests` if `store` has all of them. Otherwise write the result of `serialize` and return its own."""
    if digests is not None and all(map(store.has_blob, digests)):
        return digests
    return write_chunks(store, serialize())


def _compute_digest(data: bytes) -> str:
    return blake2b(data, digest_size=_DIGEST_BYTES).hexdigest()
