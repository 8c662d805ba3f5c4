"""Incremental Classifier and Representation Learning."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from .._jit.gemm import multiply_matrices
from ..errors import validate_count
from ..numerics.arrays import Array, pad_array
from ..numerics.locking import synchronized
from ..schema.batch import Batch
from ..schema.block import Block
from ..schema.limits import Limits
from ..schema.schema import PREDICTION_CHUNK_ROWS
from ..state import Stateful
from .base import DistillationClassifier
from .exemplars import ExemplarMemory, concatenate_blocks

MIN_REPLAY_ROWS = 16
INVERSE_TEMPERATURE = 20.0
"""Scales the cosine similarities to the class means into logits. It affects the probabilities, but not the label."""


class ICaRL(DistillationClassifier):
    """iCaRL: learn a representation from new rows and stored exemplars, and predict by the nearest mean of exemplars.

    Each step trains on the new rows and a sample of exemplars. The outputs for the current task's classes are trained
    on the labels, and those for older classes are distilled from the net as it was when the task began. Prediction
    needs no task index and is possible at any time. Unlike the other models here, it stores raw rows.

    Parameters
    ----------
    exemplars
        The maximum number of stored rows. Each class needs one, so this also limits the number of classes.
    hidden
        The sizes of the hidden layers. The last is the representation.
    distillation
        The weight of the teacher's output in the target of an older class. The label has the remaining weight. The
        paper uses 1, which suits many passes. After a single pass, the teacher is still underfitted.
    learning_rate
        Adam's step size for 16 rows. It is scaled by the square root of the number of rows in a step.
    rows_per_step
        The maximum number of new rows per optimizer step. The default is 4 to 32, depending on the feature count.
    limits
        The maximum numbers of features, categories and classes. See `Limits`.
    seed
        The seed of the model's random generator. The global generators are never used.

    Examples
    --------
    >>> from liquid_stream.datasets import load_stream
    >>> digits = load_stream("split-digits", seed=0)
    >>> model = ICaRL(exemplars=200, seed=0)
    >>> for context in digits.train:
    ...     model.begin_task()
    ...     model.learn_many(context.X, context.y)
    >>> test = digits.mixed_test()
    >>> round(float((model.predict_many(test.X) == test.y).mean()), 1), model.rows_stored <= 200
    (0.9, True)

    References
    ----------
    [^1]: Rebuffi, Kolesnikov, Sperl and Lampert (2017). iCaRL: Incremental Classifier and Representation Learning.
    """

    def __init__(
        self,
        exemplars: int = 2_000,
        hidden: tuple[int, ...] = (128, 128),
        distillation: float = 0.5,
        learning_rate: float = 0.002,
        rows_per_step: int | None = None,
        limits: Limits | None = None,
        seed: int | None = None,
    ) -> None:
        validate_count("exemplars", exemplars)
        if not 0 <= distillation <= 1:
            raise ValueError(f"distillation must lie between 0 and 1, not {distillation!r}")
        super().__init__(hidden, learning_rate, rows_per_step, limits, seed)
        self.exemplars = exemplars
        self.distillation = distillation
        max_classes = min(self._schema.limits.classes, exemplars)
        self._schema.limits = dataclasses.replace(self._schema.limits, classes=max_classes)
        self._memory = ExemplarMemory(exemplars)
        self._class_means: Array | None = None  # a cache of shape (n_dimensions, n_classes), filled by prediction

    @property
    @synchronized
    def rows_stored(self) -> int:
        """The current number of exemplars."""
        return len(self._memory)

    @property
    def _mutable_attributes(self) -> set[str]:
        return super()._mutable_attributes | {"distillation"}

    def _train_step(self, block: Block, y: Array, w: Array) -> None:
        self._grow_net(len(self.labels))
        self._memory.add_candidates(block, y, self._compute_embeddings, self._rng)
        replay_blocks, replay_y = self._memory.sample_rows(max(len(y), MIN_REPLAY_ROWS), self._rng)
        inputs = self._scaler.transform_block(concatenate_blocks([block, *replay_blocks]))

        targets = (np.concatenate([y, replay_y])[:, None] == np.arange(len(self.labels))).astype(np.float32)
        old_classes = [index for index in range(self._teacher.n_classes) if index not in self._task_classes[-1]]
        if old_classes:
            teacher_outputs = expit(self._teacher.compute_logits(inputs)[:, old_classes])
            targets[:, old_classes] += self.distillation * (teacher_outputs - targets[:, old_classes])

        sample_weights = pad_array(w, len(targets), fill_value=1)  # replayed rows have weight 1
        errors = (expit(self._net.compute_logits(inputs)) - targets) * sample_weights[:, None]
        self._apply_gradient(self._net, inputs, errors / len(targets))
        self._class_means = None

    def _compute_embeddings(self, block: Block) -> Array:
        """Return the L2-normalized activations of the last hidden layer for an unscaled `block`."""
        inputs = self._scaler.transform_block(block)
        n_dimensions, n_outputs = self._net.layer_widths[-2:]
        activations = self._net.compute_activations(inputs.feature_indices, inputs.values)
        return _normalize_rows(activations[:, -n_dimensions - n_outputs : -n_outputs])

    def _compute_probabilities(self, batch: Batch, **kwargs: Any) -> Array:
        exemplars = self._memory.rows_by_class
        class_indices = sorted(exemplars)  # an interrupted batch may have added labels that have no exemplars yet
        if self._class_means is None:
            means = np.array([self._compute_embeddings(exemplars[index]).mean(axis=0) for index in class_indices])
            self._class_means = _normalize_rows(means).T.copy()
        similarities = [
            multiply_matrices(self._compute_embeddings(block), self._class_means)
            for block in self._schema.iter_blocks(batch, PREDICTION_CHUNK_ROWS)
        ]
        logits = INVERSE_TEMPERATURE * np.concatenate(similarities, dtype=float)
        probabilities = np.zeros((len(batch), len(self.labels)))
        probabilities[:, class_indices] = softmax(logits, axis=1)
        return probabilities

    def _get_components(self) -> dict[str, Stateful]:
        return super()._get_components() | {"memory": self._memory}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_class_means": None}


def _normalize_rows(matrix: Array) -> Array:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
