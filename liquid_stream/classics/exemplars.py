"""The exemplar memory of iCaRL: a fixed budget of unscaled rows, divided equally among the classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from ..numerics.parallel import limit_blas_threads
from ..schema.block import Block
from ..state import Stateful


class ExemplarMemory(Stateful):
    """The stored rows of each class.

    The paper runs herding once, over all rows of a task. A stream never has all of them at once, so rows are admitted
    with the probability of reservoir sampling, which is uniform over the stream, and herding selects those to retain.

    Attributes
    ----------
    budget : int
        The maximum total number of rows.
    rows_by_class : dict
        A `Block` of exemplars for each class index.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.rows_by_class: dict[int, Block] = {}
        self._seen_counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return sum(map(count_block_rows, self.rows_by_class.values()))

    def add_candidates(self, block: Block, y: Array, embed: Callable[[Block], Array], rng: np.random.Generator) -> None:
        """Admit a random subset of the rows of `block`, and then reduce each class to its share of the budget.

        `y` holds the class indices. `embed` maps a block to an array of shape (n_rows, n_dimensions), in the space in
        which the class means are computed.
        """
        block_classes = np.unique(y).tolist()
        quota = self.budget // len(self.rows_by_class.keys() | block_classes)
        for class_index in block_classes:
            rows = np.flatnonzero(y == class_index)
            seen_counts = self._seen_counts[class_index] + np.arange(1, len(rows) + 1)
            admitted_rows = rows[rng.random(len(rows)) * seen_counts < quota]
            self._seen_counts[class_index] += len(rows)
            if len(admitted_rows):
                exemplars = take_block_rows(block, admitted_rows)
                if class_index in self.rows_by_class:
                    exemplars = concatenate_blocks([self.rows_by_class[class_index], exemplars])
                self.rows_by_class[class_index] = exemplars
        for class_index, exemplars in self.rows_by_class.items():
            if count_block_rows(exemplars) > quota:
                # A class that is still receiving rows leaves a tenth of its quota free, so that herding runs rarely.
                retained_count = quota - quota // 10 if class_index in block_classes else quota
                retained_rows = select_by_herding(embed(exemplars), retained_count)
                self.rows_by_class[class_index] = take_block_rows(exemplars, retained_rows)

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> tuple[list[Block], Array]:
        """Sample exemplars with replacement, uniformly over the classes. Return a block per class, and the labels."""
        y = np.sort(rng.choice(list(self.rows_by_class), row_count))
        blocks = []
        for class_index, class_row_count in Counter(y.tolist()).items():
            exemplars = self.rows_by_class[class_index]
            blocks.append(take_block_rows(exemplars, rng.integers(count_block_rows(exemplars), size=class_row_count)))
        return blocks, y

    def get_state(self) -> dict[str, Any]:
        # A list preserves the order of the classes, on which `sample_rows` depends.
        exemplars = [
            {"class_index": class_index, "feature_indices": block.feature_indices, "values": block.values}
            for class_index, block in self.rows_by_class.items()
        ]
        return {"exemplars": exemplars, "seen_counts": [list(item) for item in self._seen_counts.items()]}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows_by_class = {
            entry["class_index"]: Block(entry["feature_indices"], entry["values"]) for entry in state["exemplars"]
        }
        self._seen_counts = Counter(dict(state["seen_counts"]))


def select_by_herding(embeddings: Array, count: int) -> Array:
    """Greedily select `count` rows whose mean is closest to the mean of all `embeddings`. Return their indices."""
    centered = embeddings - embeddings.mean(axis=0)
    costs = np.square(centered).sum(axis=1) / 2  # the increase in half the squared error from adding each row
    selected_rows = np.empty(count, np.int64)
    with limit_blas_threads():
        for i in range(count):
            best_row = costs.argmin()
            selected_rows[i] = best_row
            costs += centered @ centered[best_row]
            costs[best_row] = np.inf
    return selected_rows


def count_block_rows(block: Block) -> int:
    return int(block.values.shape[1])


def take_block_rows(block: Block, row_indices: Array) -> Block:
    """Copy the rows at `row_indices`, without tokens and without the features that are missing in all of them."""
    values = block.values.take(row_indices, axis=1)
    is_present = ~np.isnan(values).all(axis=1)
    if is_present.all():
        return Block(block.feature_indices, values)
    return Block(block.feature_indices[is_present], values[is_present])


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate the rows of `blocks`, without tokens, over the union of their features."""
    feature_indices = blocks[0].feature_indices
    if all(np.array_equal(block.feature_indices, feature_indices) for block in blocks[1:]):
        return Block(feature_indices, np.hstack([block.values for block in blocks]))
    feature_indices = np.unique(np.concatenate([block.feature_indices for block in blocks]))
    dtype = np.result_type(*(block.values for block in blocks))
    values = np.full((len(feature_indices), sum(map(count_block_rows, blocks))), np.nan, dtype)
    start = 0
    for block in blocks:
        stop = start + count_block_rows(block)
        values[feature_indices.searchsorted(block.feature_indices), start:stop] = block.values
        start = stop
    return Block(feature_indices, values)
