"""The scores of the newest mature rows, by which two models on the same topics are compared."""

import math
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from compression import zstd
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from crc32c import crc32c

from liquid_service.join.segment import StoredRow
from liquid_service.log import Offsets
from liquid_stream.parsing.hashing import canonicalize_category
from liquid_stream.probability_scores import MIN_PROBABILITY

MAX_SCORED_ROWS = 100_000


class SavedScores(msgspec.Struct):
    """`columns` are the compressed arrays of a `ScoreLog`."""

    partition_keys: list[str] = []
    columns: list[bytes] = []
    start_offsets: Offsets = {}


class RowIdentity(NamedTuple):
    """Identifies a scored row in every model that reads its record.

    `rank` is its position among the `record_row_count` scored rows of that record. While one model has scored more
    rows of a record than another, none of them match.
    """

    partition_key: str
    offset: int
    record_row_count: int
    rank: int
    class_checksum: int


class RowScore(NamedTuple):
    log_loss: float
    is_correct: bool


class ScoreLog:
    """The record, the class and the scores of the newest `MAX_SCORED_ROWS` rows, in the order of scoring.

    Attributes
    ----------
    partition_keys
        The key for each partition index. It is empty for a partition that is no longer read.
    start_offsets
        The rows before these offsets were predicted by the service that exported the initial model, and are not listed.
    """

    def __init__(self, saved: SavedScores | None = None) -> None:
        saved = saved or SavedScores()
        self.partition_keys = list(saved.partition_keys)
        self.start_offsets = dict(saved.start_offsets)
        self._partition_indices = array("I")
        self._offsets = array("q")
        self._class_checksums = array("I")
        self._log_losses = array("H")  # the bits of float16 values
        self._correct_flags = array("B")
        self._columns: list[array] = [
            self._partition_indices,
            self._offsets,
            self._class_checksums,
            self._log_losses,
            self._correct_flags,
        ]
        for column, data in zip(self._columns, saved.columns, strict=False):
            column.frombytes(_decompress_values(data, column.itemsize))

    def add_rows(
        self,
        sources: Sequence[StoredRow],
        y: Sequence[Hashable],
        predictions: Sequence[Hashable],
        true_probabilities: np.ndarray,
    ) -> None:
        """`true_probabilities` has shape (n_rows,), and is NaN where the model had no classes."""
        keys = [source.partition_key for source in sources]
        indices_by_key = {key: self._intern_partition(key) for key in dict.fromkeys(keys)}
        self._partition_indices.extend(map(indices_by_key.__getitem__, keys))
        self._offsets.extend([source.offset for source in sources])
        self._class_checksums.extend(map(_compute_class_checksum, y))
        log_losses = -np.log(np.maximum(true_probabilities, MIN_PROBABILITY))
        self._log_losses.frombytes(log_losses.astype(np.float16).tobytes())
        self._correct_flags.extend([label == prediction for label, prediction in zip(y, predictions, strict=True)])
        if len(self._offsets) > 2 * MAX_SCORED_ROWS:
            self._drop_oldest_rows()

    def _intern_partition(self, partition_key: str) -> int:
        if partition_key not in self.partition_keys:
            self.partition_keys.append(partition_key)
        return self.partition_keys.index(partition_key)

    def _drop_oldest_rows(self) -> None:
        for column in self._columns:
            del column[:-MAX_SCORED_ROWS]

    def translate_keys(self, target_keys: dict[str, str]) -> None:
        """Rename the partitions. The rows of a partition that is not in `target_keys` are no longer listed."""
        self.partition_keys = [target_keys.get(key, "") for key in self.partition_keys]
        self.start_offsets = {
            target_keys[key]: start for key, start in self.start_offsets.items() if key in target_keys
        }

    def list_scores(self) -> dict[RowIdentity, RowScore]:
        """Return the rows that a trained model predicted, oldest first."""
        self._drop_oldest_rows()
        keys = map(self.partition_keys.__getitem__, self._partition_indices)
        records = list(zip(keys, self._offsets, strict=True))
        row_counts = Counter(records)
        ranks: Counter[tuple[str, int]] = Counter()
        log_losses = np.frombuffer(self._log_losses.tobytes(), np.float16).tolist()
        rows = zip(records, self._class_checksums, log_losses, self._correct_flags, strict=True)
        scores = {}
        for record, class_checksum, log_loss, correct_flag in rows:
            key, offset = record
            ranks[record] += 1
            if key and offset >= self.start_offsets.get(key, 0) and not math.isnan(log_loss):
                identity = RowIdentity(key, offset, row_counts[record], ranks[record], class_checksum)
                scores[identity] = RowScore(log_loss, bool(correct_flag))
        return scores

    def export_state(self) -> SavedScores:
        self._drop_oldest_rows()
        columns = [_compress_values(column.tobytes(), column.itemsize) for column in self._columns]
        return SavedScores(self.partition_keys, columns, self.start_offsets)


@lru_cache(4096, typed=True)
def _compute_class_checksum(label: Hashable) -> int:
    return crc32c(canonicalize_category(label).encode(errors="surrogatepass"))


def _compress_values(data: bytes, value_bytes: int) -> bytes:
    """Compress after a byte shuffle, which puts the slowly changing high bytes of the values next to each other."""
    return zstd.compress(np.frombuffer(data, np.uint8).reshape(-1, value_bytes).T.tobytes(), 1)


def _decompress_values(data: bytes, value_bytes: int) -> bytes:
    return np.frombuffer(zstd.decompress(data), np.uint8).reshape(value_bytes, -1).T.tobytes()
