"""Prediction with an output head per task."""

import abc
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from ..base import StreamClassifier
from ..errors import InputError
from ..numerics.arrays import Array
from ..numerics.locking import synchronized
from ..schema.batch import Batch
from ..schema.block import Block
from ..schema.schema import PREDICTION_CHUNK_ROWS
from .base import TaskClassifier


class MultiHeadClassifier(TaskClassifier):
    """With `task=i`, predictions cover only the labels of task i. Without `task`, one softmax spans all heads."""

    _task_labels: tuple[Any, ...] | None = None

    @property
    def labels(self) -> tuple[Any, ...]:
        return super().labels if self._task_labels is None else self._task_labels

    @abc.abstractmethod
    def _compute_head_logits(self, block: Block, head_count: int) -> list[Array]:
        """Return the logits of the first `head_count` heads for an unscaled `block`. An empty task has no head."""

    @synchronized
    def predict_one(self, x: dict[Any, Any], task: int | None = None, **kwargs: Any) -> Any:
        return StreamClassifier.predict_one(self._create_task_view(task), x, task=task)

    @synchronized
    def predict_proba_one(self, x: dict[Any, Any], task: int | None = None, **kwargs: Any) -> dict[Any, float]:
        return StreamClassifier.predict_proba_one(self._create_task_view(task), x, task=task)

    @synchronized
    def predict_many(self, X: Any, task: int | None = None, **kwargs: Any) -> Any:
        return StreamClassifier.predict_many(self._create_task_view(task), X, task=task)

    @synchronized
    def predict_proba_many(self, X: Any, task: int | None = None, **kwargs: Any) -> Any:
        return StreamClassifier.predict_proba_many(self._create_task_view(task), X, task=task)

    def _create_task_view(self, task: int | None) -> Self:
        """Return a view of this model whose `labels` are those of `task`."""
        if task is None:
            return self
        latest_task = max(len(self._task_classes) - 1, 0)
        if isinstance(task, bool) or not isinstance(task, Integral) or not 0 <= task <= latest_task:
            raise InputError(f"there is no task {task!r}: tasks are numbered from 0, and the latest is {latest_task}")
        view = self._create_view()
        view._task_labels = self.tasks[task] if self._task_classes else ()
        return view

    def _compute_probabilities(self, batch: Batch, task: int | None = None, **kwargs: Any) -> Array:
        heads = self._get_heads(None if task is None else task + 1)
        blocks = self._schema.iter_blocks(batch, PREDICTION_CHUNK_ROWS)
        logits_per_block = [self._compute_head_logits(block, len(heads)) for block in blocks]
        if task is not None:
            return softmax(np.concatenate([head_logits[-1] for head_logits in logits_per_block], dtype=float), axis=1)

        # A class that occurs in several tasks gets the sum of its outputs.
        output_probabilities = softmax(np.block(logits_per_block).astype(float), axis=1)
        output_classes = [class_index for head in heads for class_index in head]
        probabilities = np.zeros((len(batch), len(self.labels)))
        np.add.at(probabilities.T, output_classes, output_probabilities.T)
        return probabilities

    def _get_heads(self, task_count: int | None = None) -> list[dict[int, int]]:
        """Return a map from class index to output index for each non-empty task among the first `task_count`."""
        return [classes for classes in self._task_classes[:task_count] if classes]

    def _compute_cross_entropy_gradient(self, logits: Array, y: Array, w: Array) -> Array:
        """Return the gradient of the mean weighted cross-entropy with respect to the current head's `logits`."""
        output_indices = [self._task_classes[-1][class_index] for class_index in y.tolist()]
        gradient = softmax(logits, axis=1)
        gradient[np.arange(len(y)), output_indices] -= 1
        return gradient * w[:, None] / len(y)
