"""Learning without Forgetting."""

import numpy as np
from scipy.special import softmax

from ..errors import validate_positive
from ..numerics.arrays import Array
from ..schema.block import Block
from ..schema.limits import Limits
from .base import DistillationClassifier
from .multi_head import MultiHeadClassifier


class LwF(MultiHeadClassifier, DistillationClassifier):
    """Learning without Forgetting: a shared trunk with a head per task.

    During a task, the older heads are distilled on its rows from the net as it was when the task began. No rows are
    stored. Accurate prediction requires `task=`. Without it, the model predicts over all classes from heads that were
    never trained jointly.

    Parameters
    ----------
    hidden
        The sizes of the trunk's layers.
    temperature
        The softmax temperature of both the teacher and the student in the distillation loss.
    distillation
        The weight of each older head's loss relative to the loss of the current task.
    learning_rate
        Adam's step size for 16 rows. It is scaled by the square root of the number of rows in a step.
    rows_per_step
        The maximum number of rows per optimizer step. The default is 4 to 32, depending on the feature count.
    limits
        The maximum numbers of features, categories and classes. See `Limits`.
    seed
        The seed of the model's random generator. The global generators are never used.

    Examples
    --------
    >>> from liquid_stream.datasets import load_stream
    >>> digits = load_stream("split-digits", seed=0)
    >>> model = LwF(seed=0)
    >>> for context in digits.train:
    ...     model.begin_task()
    ...     model.learn_many(context.X, context.y)
    >>> model.predict_proba_many(digits.test[0].X, task=0).columns.tolist()
    [0, 1]
    >>> bool((model.predict_many(digits.test[0].X, task=0) == digits.test[0].y).mean() > 0.95)
    True

    References
    ----------
    [^1]: Li and Hoiem (2017). Learning without Forgetting.
    """

    def __init__(
        self,
        hidden: tuple[int, ...] = (128, 128),
        temperature: float = 2.0,
        distillation: float = 2.0,
        learning_rate: float = 0.001,
        rows_per_step: int | None = None,
        limits: Limits | None = None,
        seed: int | None = None,
    ) -> None:
        validate_positive("temperature", temperature)
        validate_positive("distillation", distillation)
        super().__init__(hidden, learning_rate, rows_per_step, limits, seed)
        self.temperature = temperature
        self.distillation = distillation

    @property
    def _mutable_attributes(self) -> set[str]:
        return super()._mutable_attributes | {"temperature", "distillation"}

    def _train_step(self, block: Block, y: Array, w: Array) -> None:
        self._grow_net(sum(map(len, self._task_classes)))
        inputs = self._scaler.transform_block(block)
        *old_heads, current_head = self._split_by_head(self._net.compute_logits(inputs))
        gradients = []
        if old_heads:
            teacher_heads = self._split_by_head(self._teacher.compute_logits(inputs))[:-1]
            scale = self.distillation * self.temperature / len(y)
            for logits, teacher_logits in zip(old_heads, teacher_heads, strict=True):
                errors = self._compute_soft_targets(logits) - self._compute_soft_targets(teacher_logits)
                gradients.append(scale * errors)
        gradients.append(self._compute_cross_entropy_gradient(current_head, y, w))
        self._apply_gradient(self._net, inputs, np.hstack(gradients))

    def _compute_soft_targets(self, logits: Array) -> Array:
        return softmax(logits / self.temperature, axis=1)

    def _split_by_head(self, logits: Array) -> list[Array]:
        """Split the net's `logits`, which are those of all heads concatenated in task order."""
        head_ends = np.cumsum([len(head) for head in self._get_heads()])
        return np.split(logits, head_ends[:-1], axis=1)

    def _compute_head_logits(self, block: Block, head_count: int) -> list[Array]:
        logits = self._net.compute_logits(self._scaler.transform_block(block))
        return self._split_by_head(logits)[:head_count]
