"""The label join of a service with a model per key."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.join.aggregation import EventAggregator
from liquid_service.join.buffer import RowSlot
from liquid_service.join.key_index import hash_id
from liquid_service.join.label_join import LabelJoin, SavedJoin
from liquid_service.join.label_table import MAX_LABEL_ENTRIES
from liquid_service.join.segment import LEARNED, StoredRow
from liquid_service.join.settings import JoinSettings
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages import Label
from liquid_service.messages.row_keys import KEY_HASH_BYTES, RowKeyReader, hash_key
from liquid_stream import InputError
from liquid_stream.keyed import normalize_key

OBSERVE_ERROR_MESSAGE = '"observe" is not supported with key_field'
_NO_KEY = b""


class KeyedLabelJoin(LabelJoin):
    """Holds the rows of all keys, and prevents one key's rows and labels from displacing those of another.

    A label needs no key while its id is unique. If a second key uses an id, its row is stored under a *qualified id*,
    and a marker under the qualified id of `_NO_KEY` then rejects the labels without a key. A row's reference begins
    with the hash of its key, so that this needs no read from disk.

    All keys share one table of labels, to which each may add at most `max_classes`.
    """

    def __init__(
        self,
        settings: JoinSettings,
        blobs: BlobStore,
        saved: SavedJoin | None,
        aggregator: EventAggregator | None,
        key_reader: RowKeyReader,
    ) -> None:
        super().__init__(settings, blobs, saved, aggregator)
        self._key_reader = key_reader
        self._labels.max_entries = MAX_LABEL_ENTRIES
        self._label_counts = Counter(saved.label_counts_by_key if saved else {})

    def export_state(self) -> SavedJoin:
        return msgspec.structs.replace(super().export_state(), label_counts_by_key=dict(self._label_counts))

    def remove_key(self, key: str) -> int:
        """Erase the rows of `key`, and return their number."""
        key_hash = hash_key(key)
        self._label_counts.pop(key_hash.hex(), None)
        return self.buffer.erase_rows(key_hash)

    # References

    def _aggregate_row(self, row: StoredRow) -> bytes:
        return self._hash_row_key(row) + super()._aggregate_row(row)

    def _get_aggregate_reference(self, slot: RowSlot) -> bytes:
        reference = slot.reference[KEY_HASH_BYTES:]
        return reference if any(reference) else b""

    def _hash_row_key(self, row: StoredRow) -> bytes:
        return hash_key(self._key_reader.read_key(msgspec.json.decode(row.features)))

    def _find_key_hash(self, row_id: str) -> bytes:
        """Return the hash of the key of the row with this id, or `_NO_KEY` if there is no such row."""
        slot = self.buffer.find_key(hash_id(row_id))
        return slot.reference[:KEY_HASH_BYTES] if slot else _NO_KEY

    # Ids

    def resolve_id(self, row_id: str, key_value: Any) -> str:
        key = normalize_key(key_value, default_key="")
        if not key:
            if self._has_id(_qualify_id(row_id, _NO_KEY)):
                raise RejectedError(f"several keys have a row with the id {row_id!r}: send the key with the label")
            return row_id
        key_hash = hash_key(key)
        qualified_id = _qualify_id(row_id, key_hash)
        return row_id if self._find_key_hash(row_id) == key_hash and not self._has_id(qualified_id) else qualified_id

    def _hash_row_id(self, row: StoredRow) -> int:
        key_hash = self._hash_row_key(row)
        qualified_id = _qualify_id(row.id, key_hash)
        is_taken = self._find_key_hash(row.id) not in (key_hash, _NO_KEY)
        if is_taken and not self._has_id(marker_id := _qualify_id(row.id, _NO_KEY)):
            self.buffer.append_row(hash_id(marker_id), 0, LEARNED, StoredRow())
        return hash_id(qualified_id if is_taken or self._has_id(qualified_id) else row.id)

    def _has_id(self, row_id: str) -> bool:
        return self.buffer.find_key(hash_id(row_id)) is not None

    # Labels

    def add_labelled_row(self, row: StoredRow, label: Label) -> bool:
        try:
            key_hash = self._hash_row_key(row)
        except InputError:
            if self._find_key_hash(row.id) == _NO_KEY:
                raise
            self.add_label(self.resolve_id(row.id, None), label)  # the event is only the label of an earlier row
            return False
        if not self._labels.has_label(label):
            self._count_new_label(key_hash, label)
        return super().add_labelled_row(row, label)

    def check_labels(self, labels: Iterable[Label], observe: bool) -> None:
        """Each label is checked by `add_label` instead, so that it does not reject those of other keys."""
        if observe:
            raise RejectedError(OBSERVE_ERROR_MESSAGE)

    def add_label(self, row_id: str, label: Label, weight: float | None = None, observe: bool = False) -> None:
        if not self._labels.has_label(label):
            self._count_new_label(self._find_key_hash(row_id), label)
        super().add_label(row_id, label, weight, observe)

    def _count_new_label(self, key_hash: bytes, label: Label) -> None:
        max_classes = self._settings.max_classes
        if self._label_counts[key_hash.hex()] >= max_classes:
            source = "before their rows" if key_hash == _NO_KEY else "for one key"
            raise RejectedError(
                f"over max_classes ({max_classes}) different labels have arrived {source}, among them {label!r}: "
                "check that the label is not an id or a quantity",
                "limit",
            )
        self._label_counts[key_hash.hex()] += 1


def _qualify_id(row_id: str, key_hash: bytes) -> str:
    return f"\0{key_hash.hex()}:{row_id}"
