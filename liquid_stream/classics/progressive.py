"""Progressive neural networks."""

from typing import Any, NamedTuple

import numpy as np

from ..learners.nets.net import Net
from ..numerics.arrays import Array
from ..preprocessing.scaler import OnlineScaler
from ..schema.block import Block
from ..schema.limits import Limits
from .multi_head import MultiHeadClassifier


class _TaskColumn(NamedTuple):
    """The scaler and the layers of one task. Each layer is a `Net` without hidden layers, which is a linear map."""

    scaler: OnlineScaler
    layers: list[Net]


class ProgressiveNet(MultiHeadClassifier):
    """A progressive net: a column of layers per task, frozen when the next task begins.

    The inputs of a layer are the previous layer of its column and, through lateral connections, that of every earlier
    column. Each column has its own scaler, so the outputs for an earlier task never change. The model grows with each
    task, and accurate prediction requires `task=`. Without it, the model predicts over all classes.

    Parameters
    ----------
    hidden
        The sizes of each column's hidden layers.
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
    >>> model = ProgressiveNet(seed=0)
    >>> predictions = []
    >>> for context in digits.train:
    ...     model.begin_task()
    ...     model.learn_many(context.X, context.y)
    ...     predictions.append(model.predict_proba_many(digits.test[0].X, task=0))
    >>> predictions[0].equals(predictions[-1])
    True

    References
    ----------
    [^1]: Rusu et al. (2016). Progressive Neural Networks.
    """

    def __init__(
        self,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float = 0.002,
        rows_per_step: int | None = None,
        limits: Limits | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(hidden, learning_rate, rows_per_step, limits, seed)
        self._task_columns: list[_TaskColumn] = []  # the last one's scaler is `_scaler`

    def _create_column(self) -> _TaskColumn:
        return _TaskColumn(OnlineScaler(), [Net(()) for _ in range(len(self.hidden) + 1)])

    def _initialize_task(self) -> None:
        if self._task_columns:
            layers = self._task_columns[-1].layers
            layers[:] = [layer.copy(inference_only=True) for layer in layers]
        column = self._create_column()
        self._task_columns.append(column)
        self._scaler = column.scaler

    def _train_step(self, block: Block, y: Array, w: Array) -> None:
        layers = self._task_columns[-1].layers
        fan_ins = [len(self._schema.features), *(width * len(self._task_columns) for width in self.hidden)]
        fan_outs = [*self.hidden, len(self._task_classes[-1])]
        for layer, fan_in, fan_out in zip(layers, fan_ins, fan_outs, strict=True):
            layer.prepare_training(fan_in, fan_out, self._rng)

        head_logits, layer_inputs = self._run_columns(block, len(self._task_columns))
        gradient = self._compute_cross_entropy_gradient(head_logits[-1], y, w)
        for depth in range(len(self.hidden), 0, -1):
            # The current column's units are the last `width` inputs, and only they receive a gradient.
            width = self.hidden[depth - 1]
            weights, _ = layers[depth].get_layers()[0]
            is_active = layer_inputs[depth].values[-width:].T > 0
            input_gradient = (gradient @ weights[-width:].T) * is_active
            self._apply_gradient(layers[depth], layer_inputs[depth], gradient)
            gradient = input_gradient
        self._apply_gradient(layers[0], layer_inputs[0], gradient)

    def _compute_head_logits(self, block: Block, head_count: int) -> list[Array]:
        return self._run_columns(block, head_count)[0]

    def _run_columns(self, block: Block, column_count: int) -> tuple[list[Array], list[Block]]:
        """Return the logits of the first `column_count` columns, and the inputs of each layer of the last of them."""
        head_logits = []
        # Per depth, the activations of all columns so far, of shape (n_units, n_rows).
        activations = [np.empty((0, block.values.shape[1]), np.float32) for _ in self.hidden]
        for scaler, layers in self._task_columns[:column_count]:
            layer_inputs = [scaler.transform_block(block)]
            for depth, layer in enumerate(layers[:-1]):
                outputs = np.maximum(layer.compute_logits(layer_inputs[-1]).T, 0, order="C")
                activations[depth] = np.concatenate([activations[depth], outputs])
                layer_inputs.append(Block(np.arange(len(activations[depth])), activations[depth]))
            head_logits.append(layers[-1].compute_logits(layer_inputs[-1]))
        return head_logits, layer_inputs

    def _get_state(self) -> dict[str, Any]:
        columns = [
            {"scaler": scaler.get_state(), "layers": [layer.get_state() for layer in layers]}
            for scaler, layers in self._task_columns
        ]
        return super()._get_state() | {"task_columns": columns}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._task_columns = []
        for column_state in state["task_columns"]:
            column = self._create_column()
            column.scaler.set_state(column_state["scaler"])
            for layer, layer_state in zip(column.layers, column_state["layers"], strict=True):
                layer.set_state(layer_state)
            self._task_columns.append(column)
            self._scaler = column.scaler
