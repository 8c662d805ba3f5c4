"""The voters' nets, with their shared scaler and training procedure."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..learners.nets.net import Net
from ..numerics.arrays import Array, pad_array, softmax_rows
from ..numerics.parallel import MIN_PARALLEL_VALUES, map_on_two_threads
from ..preprocessing.scaler import OnlineScaler, RefitSchedule
from ..schema.block import Block

BASE_LEARNING_RATE = 0.00075
"""The default learning rate is this times the square root of the rows per optimiser step."""
GROWTH_WINDOW_ROWS = 4096
"""A net is tested for saturation once per this many of its training rows."""
MIN_SATURATED_ERROR = 0.05
"""A net whose mean error over a window is at most this is not widened."""


@inline_kernel
def get_default_rows_per_step(n_features: int) -> int:
    """Return the default mini-batch size.

    The cost of an optimiser step is independent of the number of rows, so nets with few inputs can take more steps.
    """
    return min(max(n_features // 16, 4), 32)


class TrainingSettings(NamedTuple):
    """The parameters of `LiquidClassifier` that control the training of a voter."""

    scale: bool
    learning_rate: float | None
    rows_per_step: int | None
    max_parameters: int | None


class Voters(JitStruct):
    """One net per voter. A mechanism decides which of them learn and which predict.

    Attributes
    ----------
    nets : tuple of Net
    scaler : OnlineScaler
    refit_schedule : RefitSchedule
    class_counts : ndarray of shape (n_voters, n_classes)
        The number of rows that each voter has learned.
    growth_statistics : ndarray of shape (n_voters, 3)
        The row count and the summed error of the current growth window, and the mean error of the previous window.
        A row's error is 1 minus the predicted probability of its class.
    n_features, n_classes, row_count : int
        The totals as of the last `register_block`.
    rng : numpy.random.Generator
    """

    nets: tuple[Net, ...]
    scaler: OnlineScaler
    refit_schedule: RefitSchedule
    class_counts = np.zeros((0, 0), np.int64)
    growth_statistics = np.zeros((0, 3))
    n_features = 0
    n_classes = 0
    row_count = 0
    # A struct field cannot be None, so 0 stands for an unset parameter.
    _learning_rate = 0.0
    _rows_per_step = 0
    _max_parameters = 0
    _saved_attributes = (
        "nets",
        "scaler",
        "refit_schedule",
        "class_counts",
        "growth_statistics",
        "n_features",
        "n_classes",
        "row_count",
        "rng",
    )

    def __init__(self, nets: list[Net], settings: TrainingSettings, rng: np.random.Generator) -> None:
        self.nets = tuple(nets)
        self.scaler = OnlineScaler(settings.scale)
        self.refit_schedule = RefitSchedule()
        self.rng = rng
        self.apply_settings(settings)
        self.growth_statistics = pad_array(self.growth_statistics, len(nets))
        self.class_counts = pad_array(self.class_counts, len(nets))

    def apply_settings(self, settings: TrainingSettings) -> None:
        """Set the settings that can change after training has begun, which are all but `scale`."""
        self._learning_rate = settings.learning_rate or 0
        self._rows_per_step = settings.rows_per_step or 0
        self._max_parameters = settings.max_parameters or 0

    def __len__(self) -> int:
        return len(self.nets)

    @kernel
    def register_block(self, block: Block, n_features: int, n_classes: int) -> None:
        """Update the totals and the scaler's statistics with a raw `block` that is about to be learned."""
        if n_classes > self.n_classes:
            self._add_classes(n_classes)
        self.n_features = n_features
        self.row_count += block.values.shape[1]
        self.scaler.update_statistics(block)

    def _add_classes(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.class_counts = pad_array(self.class_counts, n_classes, 1)

    def refit_scaler(self, students: Collection[int], block_row_count: int) -> tuple[Array, Array]:
        """Refit the scaler, and return the `gain` and `shift` of `OnlineScaler.refit_transforms`.

        The other voters' nets are adjusted to compute the same function as before. `students` adapt by training.
        """
        self.refit_schedule.record_refit(self.row_count, block_row_count, self.n_features)
        gain, shift = self.scaler.refit_transforms()
        gain = pad_array(gain, self.n_features, fill_value=1)
        shift = pad_array(shift, self.n_features)
        for voter, net in enumerate(self.nets):
            if self.scaler.enabled and voter not in students:
                net.apply_input_rescaling(gain, shift)
        return gain, shift

    @kernel
    def train_voter(self, voter: int, inputs: Block, y: Array, w: Array, logit_offsets: Array) -> None:
        """Train one voter on scaled `inputs`. `logit_offsets`, unless empty, are added to its logits in the loss."""
        net = self.nets[voter]
        row_count = len(y)
        self._prepare_net(net)
        rows_per_step = self._rows_per_step or get_default_rows_per_step(len(inputs.feature_indices))
        step_count = -(-row_count // rows_per_step)  # rounded up
        learning_rate = self._learning_rate or BASE_LEARNING_RATE * math.sqrt(row_count / step_count)
        error_sum = net.learn_block(inputs, y, w, logit_offsets, step_count, learning_rate)
        if self._max_parameters:
            self._widen_if_saturated(voter, row_count, error_sum)
        for class_index in y:
            self.class_counts[voter, class_index] += 1

    def train_students(self, students: Sequence[int], inputs: Block, y: Array, w: Array) -> None:
        for student in students:  # sequentially, since resizing a net draws from the shared `rng`
            self._prepare_net(self.nets[student])
        self._map_voters(
            lambda student: self.train_voter(student, inputs, y, w, np.zeros(0, np.float32)), students, inputs
        )

    def _map_voters(self, function: Callable[[int], Any], voters: Sequence[int], inputs: Block) -> list[Any]:
        """Map `function` over `voters` on two threads, unless `inputs` is small or the nets would share an RNG."""
        is_sequential = inputs.values.size < MIN_PARALLEL_VALUES or self._max_parameters or self.nets[0]._uses_torch
        return list(map(function, voters)) if is_sequential else map_on_two_threads(function, voters)

    @kernel
    def _prepare_net(self, net: Net) -> None:
        if net.n_classes < self.n_classes or net.n_features < self.n_features or net.is_inference_only:
            self._resize_net(net)

    def _resize_net(self, net: Net) -> None:
        net.prepare_training(self.n_features, self.n_classes, self.rng)

    def _widen_if_saturated(self, voter: int, row_count: int, error_sum: float) -> None:
        """Widen the voter's net if its mean error over a window is high and within 10% of the previous window's."""
        statistics = self.growth_statistics[voter]
        statistics[:2] += row_count, error_sum
        window_row_count, window_error_sum, previous_error = statistics
        if window_row_count >= GROWTH_WINDOW_ROWS:
            mean_error = window_error_sum / window_row_count
            statistics[:] = 0, 0, mean_error
            if mean_error > MIN_SATURATED_ERROR and 0.9 * previous_error < mean_error < 1.1 * previous_error:
                self.nets[voter].widen_hidden_layers(self._max_parameters, self.rng)

    def predict_probabilities(self, voters: Sequence[int], inputs: Block, n_classes: int) -> Array:
        """Return probabilities of shape (len(voters), n_rows, n_classes), which are uniform for an untrained voter."""
        outputs = np.full((len(voters), inputs.values.shape[1], n_classes), -np.inf, np.float32)

        def predict_voter(index: int) -> None:
            net = self.nets[voters[index]]
            if net.n_classes:
                outputs[index, :, : net.n_classes] = net.compute_logits(inputs)
            else:
                outputs[index] = 0
            softmax_rows(outputs[index])

        self._map_voters(predict_voter, range(len(voters)), inputs)
        return outputs

    def create_frozen_copy(self) -> Voters:
        """Return a copy for prediction only."""
        frozen = copy.copy(self)
        frozen.nets = tuple(net.copy(inference_only=True) for net in self.nets)
        frozen.class_counts = self.class_counts.copy()
        frozen.scaler = self.scaler.create_frozen_copy()
        return frozen
