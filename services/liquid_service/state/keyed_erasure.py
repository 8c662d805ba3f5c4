"""Erase deleted keys from earlier snapshots, so that the other keys can still be rolled back."""

from typing import Any, NamedTuple, Self

import msgspec

from liquid_service.join.label_join import SavedJoin
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages.row_keys import RowKeyReader, hash_key
from liquid_service.state.batch_training import TrainingExample
from liquid_service.state.model_blobs import ModelBlobStore
from liquid_service.state.trainer_state import DELETED_KEY_COUNT, SavedKeys, SerializedSnapshot, parse_snapshot_metadata
from liquid_stream import SnapshotError
from liquid_stream.keyed import list_blob_digests
from liquid_stream.keyed.manifest import read_index, write_index
from liquid_stream.snapshot import pack_snapshot, read_extra, unpack_snapshot


class KeyDeletions(NamedTuple):
    """The deletions that a snapshot includes: their number, and the hexadecimal key hashes of the latest ones."""

    total_count: int
    key_hashes: list[str]

    @classmethod
    def from_snapshot(cls, data: bytes) -> Self:
        saved = read_extra(data)["service"]
        return cls(saved["counts"][DELETED_KEY_COUNT], saved["keys"]["deleted_key_hashes"])

    def select_key_hashes(self, previous_count: int) -> set[str]:
        """Return the hashes of the deletions after the first `previous_count`, or raise if some are not recorded."""
        start = len(self.key_hashes) - (self.total_count - previous_count)
        if start < 0:
            raise SnapshotError(f"it precedes more than the latest {len(self.key_hashes)} deletions of keys")
        return set(self.key_hashes[start:])


def erase_deleted_keys(data: bytes, deletions: KeyDeletions, blobs: BlobStore) -> SerializedSnapshot:
    """Return the snapshot `data` without the keys that were deleted after it. Its new index is added to `blobs`.

    It loses the label join and the window aggregates of all keys. They are valid only with a replay of the log, which
    holds the rows of the deleted keys. Raise `SnapshotError` or `UnavailableError` if the snapshot cannot be converted.
    """
    saved = read_extra(data)["service"]
    if not saved.get("keys"):
        raise SnapshotError("it was written without key_field")
    keys = msgspec.convert(saved["keys"], SavedKeys)
    key_hashes = deletions.select_key_hashes(saved["counts"].get(DELETED_KEY_COUNT, 0))

    def is_retained(key: str | None) -> bool:
        return key is None or hash_key(key).hex() not in key_hashes

    store = ModelBlobStore(blobs, pins_blobs=False)
    entries = {key: entry for key, entry in read_index(keys.manifest, store).items() if is_retained(key)}
    manifest = keys.manifest | {"index": write_index(store, entries)}
    key_reader = RowKeyReader(keys.manifest["key_field"], set())
    examples = msgspec.json.decode(msgspec.convert(saved["partial_step"], bytes), type=list[TrainingExample])
    examples = [example for example in examples if is_retained(key_reader.find_key(example.features))]
    row_count = sum(entry.statistics.rows_learned for entry in entries.values()) + len(examples)
    changes: dict[str, Any] = {
        "info": saved["info"] | {"rows_learned": row_count, "has_only_models": True},
        "counts": saved["counts"] | {DELETED_KEY_COUNT: deletions.total_count},
        "keys": SavedKeys(manifest, keys.step_window),
        "blob_digests": sorted(list_blob_digests(manifest, store)),
        "partial_step": msgspec.json.encode(examples),
        "pending_release": None,
        "join": SavedJoin(),
        "aggregates": None,
    }
    extra = {"service": saved | msgspec.to_builtins(changes, str_keys=True)}
    return parse_snapshot_metadata(pack_snapshot(unpack_snapshot(data), extra))
