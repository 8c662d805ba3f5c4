"""The recent labelled rows from which the realised scores are computed, and their form in a snapshot."""

import json
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from itertools import batched, chain, compress
from typing import Self

import msgspec
import numpy as np

from liquid_stream.parsing.names import decode_name, encode_name
from liquid_stream.probability_scores import BIN_COUNT, ProbabilityScores, ScoreWindow

ACCURACY_WINDOW_ROWS = 1000
_MAX_SAVED_BLOCKS = 4

type LabelPair = tuple[Hashable, Hashable]
"""A row's label and its prediction."""


class _SavedBlock(msgspec.Struct):
    """A `ProbabilityScores`, by label index. A histogram is the indices of its non-empty bins, and their counts."""

    class_counts: dict[int, int]
    total_log_loss: float
    histograms: dict[int, tuple[list[int], list[int]]]


class SavedRecentRows(msgspec.Struct):
    """`labels` is a list in ASCII JSON, which can hold any string. The other fields refer to a label by its index."""

    labels: str = "[]"
    label_pairs: list[int] = []
    blocks: list[_SavedBlock] = []


class RecentRows:
    """The last `ACCURACY_WINDOW_ROWS` labels with their predictions, and the window of the probability scores."""

    def __init__(self) -> None:
        self.label_pairs: deque[LabelPair] = deque(maxlen=ACCURACY_WINDOW_ROWS)
        self.score_window = ScoreWindow(ProbabilityScores())

    def add_rows(self, label_pairs: Sequence[LabelPair], true_probabilities: np.ndarray) -> None:
        """Add rows with the predicted probability of each one's label, which is NaN if the model had no classes."""
        self.label_pairs.extend(label_pairs)
        has_probability = ~np.isnan(true_probabilities)
        labels = [label for label, _ in compress(label_pairs, has_probability.tolist())]
        block = ProbabilityScores()
        block.add_true_class_probabilities(labels, true_probabilities[has_probability])
        self.score_window.add_block(block)

    def export_rows(self) -> SavedRecentRows:
        blocks = self.score_window.merge_blocks(_MAX_SAVED_BLOCKS)
        flat_pairs = list(chain.from_iterable(self.label_pairs))
        labels = dict.fromkeys(chain(flat_pairs, *(block.class_counts for block in blocks)))
        indices = {label: index for index, label in enumerate(labels)}
        saved_blocks = [
            _SavedBlock(
                class_counts={indices[label]: count for label, count in block.class_counts.items()},
                total_log_loss=block.total_log_loss,
                histograms={
                    indices[label]: (np.flatnonzero(histogram).tolist(), histogram[histogram > 0].tolist())
                    for label, histogram in block.histograms.items()
                },
            )
            for block in blocks
        ]
        encoded_labels = json.dumps([encode_name(label) for label in labels])
        return SavedRecentRows(encoded_labels, [indices[label] for label in flat_pairs], saved_blocks)

    @classmethod
    def from_saved(cls, saved: SavedRecentRows) -> Self:
        recent_rows = cls()
        labels = [decode_name(label) for label in json.loads(saved.labels)]
        for label_index, prediction_index in batched(saved.label_pairs, 2, strict=True):
            recent_rows.label_pairs.append((labels[label_index], labels[prediction_index]))
        for saved_block in saved.blocks:
            block = ProbabilityScores()
            block.class_counts = Counter({labels[index]: count for index, count in saved_block.class_counts.items()})
            block.total_log_loss = saved_block.total_log_loss
            for index, (bin_indices, counts) in saved_block.histograms.items():
                block.histograms[labels[index]] = np.bincount(bin_indices, counts, BIN_COUNT).astype(int)
            recent_rows.score_window.add_block(block)
        return recent_rows
