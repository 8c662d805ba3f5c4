"""Feature attribution by occlusion (Robnik-Šikonja and Kononenko, 2008).

A column's contribution is the decrease in the predicted class's log-odds when that column is missing.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from ..numerics.arrays import Array
from ..schema.batch import Batch
from ..schema.block import Block
from ..schema.schema import Schema

OCCLUSION_BATCH_ROWS = 256
"""The number of occluded rows that are predicted at a time."""
PROBABILITY_EPSILON = 1e-6
"""Probabilities are clipped this far from 0 and 1, so that their log-odds are finite."""
MIN_CONTRIBUTION = 0.001
"""Contributions of smaller magnitude, in log-odds, are not reported."""


class Reason(NamedTuple):
    """One column's contribution to a prediction.

    Attributes
    ----------
    column
        The column's name.
    push
        What the column's value adds to the log-odds of the prediction. It is negative for evidence against it.
    """

    column: Hashable
    push: float


def compute_occlusion_reasons(
    schema: Schema,
    batch: Batch,
    class_indices: Array,
    predict_probabilities: Callable[[Block], Array],
    max_reasons: int,
) -> Iterator[list[Reason]]:
    """Yield, for each row of `batch`, up to `max_reasons` contributions by descending magnitude.

    Parameters
    ----------
    class_indices : ndarray of shape (n_rows,)
        The class to explain for each row.
    predict_probabilities
        Maps a block to an array of shape (n_block_rows, n_classes).
    """
    column_names = list(schema.columns.indices)
    for row_slice in batch.get_block_slices(max(1, OCCLUSION_BATCH_ROWS // (len(column_names) + 1))):
        block = schema.build_block(batch, row_slice)
        block_classes = class_indices[row_slice]
        row_count = len(block_classes)
        source_columns = schema.features.source_columns[block.feature_indices]
        present_columns = np.union1d(source_columns, block.tokens["column"])
        occluded_columns = np.concatenate([[-1], present_columns])  # -1 gives the unmodified rows

        chunks = []
        for start in range(0, len(occluded_columns), OCCLUSION_BATCH_ROWS):
            chunk_columns = occluded_columns[start : start + OCCLUSION_BATCH_ROWS]
            chunks.append(predict_probabilities(_build_occluded_block(block, source_columns, chunk_columns)))
        probabilities = np.concatenate(chunks).reshape(len(occluded_columns), row_count, -1)
        class_probabilities = probabilities[:, np.arange(row_count), block_classes]
        log_odds = logit(class_probabilities.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON))

        contributions = (log_odds[0] - log_odds[1:]).T
        rankings = np.argsort(-abs(contributions), 1, "stable")[:, :max_reasons]
        for row_contributions, ranking in zip(contributions.tolist(), rankings.tolist(), strict=True):
            yield [
                Reason(column_names[present_columns[index]], row_contributions[index])
                for index in ranking
                if abs(row_contributions[index]) >= MIN_CONTRIBUTION
            ]


def _build_occluded_block(block: Block, source_columns: Array, occluded_columns: Array) -> Block:
    """Repeat the rows of `block` once for each of `occluded_columns`, with that column missing.

    `source_columns` holds the column index of each of the block's features.
    """
    row_count = block.values.shape[1]
    occluded_mask = (source_columns[:, None] == occluded_columns).repeat(row_count, 1)
    values = np.where(occluded_mask, np.nan, np.tile(block.values, len(occluded_columns)))
    repetitions, token_indices = (occluded_columns[:, None] != block.tokens["column"]).nonzero()
    tokens = block.tokens[token_indices]
    tokens["row"] += repetitions * row_count
    return Block(block.feature_indices, values, tokens)
