"""The manifest of a keyed model: a small JSON object that refers to all of its state by digest.

    version                          1
    key_field, shared, default_key   the constructor's arguments
    max_keys
    template                         the digests of a snapshot of the constructor's `model`
    shared_model                     the digests of a snapshot of the shared model, or null
    index                            the digests of each non-empty shard of the index

A shard is compressed JSON that maps each of its keys to the digests of the key's snapshot and to its statistics.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from compression import zstd
from typing import Any, NamedTuple

from ..errors import SnapshotError
from .blobs import BlobReference, BlobStore, Digests, write_chunks
from .statistics import KeyStatistics

MANIFEST_VERSION = 1
SHARD_COUNT = 64
"""The index is split by a hash of the key, so that a change to one key rewrites a small part of it."""

type Manifest = dict[str, Any]


class IndexEntry(NamedTuple):
    digests: Digests
    statistics: KeyStatistics


def write_index(store: BlobStore, entries: Mapping[str, IndexEntry]) -> list[list[str]]:
    """Write the shards of `entries`, and return the manifest's `index`. It does not depend on the order of the keys."""
    shards: list[dict[str, Any]] = [{} for _ in range(SHARD_COUNT)]
    for key, (digests, statistics) in sorted(entries.items()):
        shard_index = zlib.crc32(key.encode(errors="surrogatepass")) % SHARD_COUNT
        shards[shard_index][key] = {"digests": digests, "statistics": vars(statistics)}
    return [list(write_chunks(store, zstd.compress(json.dumps(shard).encode()))) for shard in shards if shard]


def read_index(manifest: Manifest, store: BlobStore) -> dict[str, IndexEntry]:
    validate_version(manifest)
    return dict(entry for digests in manifest["index"] for entry in _iter_shard(BlobReference(store, tuple(digests))))


def _iter_shard(shard: BlobReference) -> Iterator[tuple[str, IndexEntry]]:
    for key, entry in json.loads(zstd.decompress(shard.read_bytes())).items():
        yield key, IndexEntry(tuple(entry["digests"]), KeyStatistics(**entry["statistics"]))


def validate_version(manifest: Manifest) -> None:
    version = manifest.get("version")
    if version != MANIFEST_VERSION:
        raise SnapshotError(f"the manifest has version {version!r}, and this release reads version {MANIFEST_VERSION}")


def list_blob_digests(manifest: Manifest, store: BlobStore) -> set[str]:
    """Return the digest of every blob that `manifest` needs. Only the index is read from `store`."""
    key_digests = [entry.digests for entry in read_index(manifest, store).values()]
    return set().union(manifest["template"], manifest["shared_model"] or (), *manifest["index"], *key_digests)
