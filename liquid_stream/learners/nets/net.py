"""A voter's net: a small ReLU net that grows with the schema."""

import copy
import itertools
from typing import Any, Self

import numpy as np

from ..._jit.dispatcher import kernel
from ...numerics.arrays import Array, pad_array, reserve_capacity
from ...schema.block import Block
from . import net2net
from .perceptron import MultilayerPerceptron

Layers = list[tuple[Array, Array]]
"""Each layer's weights, of shape (n_inputs, n_outputs), and bias, of shape (n_outputs,)."""


class Net(MultilayerPerceptron):
    """A multilayer perceptron that can gain features, classes and hidden units.

    It has no parameters until the first call to `prepare_training`. A subclass that sets `_uses_torch` overrides
    `compute_logits` and `learn_block` in Python, and the kernels call those overrides.

    Parameters
    ----------
    hidden
        The width of each hidden layer.
    """

    _uses_torch = False

    def __init__(self, hidden: tuple[int, ...]) -> None:
        self.layer_widths = np.array([*hidden, 0], np.int64)

    @kernel
    def compute_logits(self, block: Block) -> Array:
        """Return the logits, with shape (n_rows, self.n_classes)."""
        logits = np.zeros((block.values.shape[1], self.n_classes), np.float32)
        if self.n_classes and self._uses_torch:
            self._compute_logits_with_torch(block, logits)
        elif self.n_classes:
            activations = self.compute_activations(block.feature_indices, block.values)
            for row in range(len(logits)):
                for c in range(self.n_classes):
                    logits[row, c] = activations[row, c - self.n_classes]
        return logits

    @kernel
    def learn_block(
        self, block: Block, y: Array, w: Array, logit_offsets: Array, step_count: int, learning_rate: float
    ) -> float:
        """Train on a block. The parameters and the result are those of `run_training_steps`."""
        if self._uses_torch:
            return self._learn_block_with_torch(block, y, w, logit_offsets, step_count, learning_rate)
        return self.run_training_steps(block, y, w, logit_offsets, step_count, learning_rate)

    def _compute_logits_with_torch(self, block: Block, logits: Array) -> None:
        logits[:] = self.compute_logits(block)

    def _learn_block_with_torch(self, *arguments: Any) -> float:
        return self.learn_block(*arguments)

    @kernel
    def apply_logit_gradient(self, block: Block, logit_gradient: Array, learning_rate: float) -> None:
        """Take one Adam step on any loss, given its `logit_gradient` of shape (n_rows, n_classes)."""
        activations = self.compute_activations(block.feature_indices, block.values)
        for row in range(len(logit_gradient)):
            for c in range(self.n_classes):
                activations[row, c - self.n_classes] = logit_gradient[row, c]
        self.backward(block.feature_indices, block.values, activations, learning_rate)

    def validate_feature_count(self, n_features: int) -> None:
        """Raise `InputError` if this net cannot accept `n_features` features."""

    def get_layers(self, moment_index: int = 0) -> Layers:
        """Return views of each layer's parameters or, with `moment_index` 1 or 2, of their Adam moments."""
        return split_layers(
            self.input_weights[moment_index, : self.n_features],
            self.flat_parameters[moment_index],
            self.layer_widths.tolist(),
        )

    def set_layers(self, layers: Layers, *adam_moments: Layers) -> None:
        """Replace the parameters with `layers`. Without the first and second `adam_moments`, Adam is reset."""
        input_weights = []
        flat_parameters = []
        for layer_values in layers, *adam_moments:
            first_weights, *other_arrays = itertools.chain.from_iterable(layer_values)
            input_weights.append(first_weights)
            flat_parameters.append(np.concatenate([array.ravel() for array in other_arrays]))
        self.input_weights = pad_array(np.ascontiguousarray(input_weights, np.float32), 3)
        self.flat_parameters = pad_array(np.stack(flat_parameters, dtype=np.float32), 3)
        self.layer_widths = np.array([len(bias) for _, bias in layers], np.int64)
        self.n_features = self.input_weights.shape[1]
        self.n_classes = int(self.layer_widths[-1])
        if not adam_moments:
            self.step_count = 0

    def prepare_training(self, n_features: int, n_classes: int, rng: np.random.Generator) -> None:
        """Initialise or grow the parameters and the Adam state.

        New features and classes start with zero weights, so the existing logits do not change.
        """
        if self.is_inference_only:
            self.set_layers(self.get_layers())
        if not self.n_classes:
            self.set_layers(initialize_layers([n_features, *self.layer_widths[:-1].tolist(), n_classes], rng))
        if n_classes > self.n_classes:
            layers_and_moments = [self.get_layers(moment_index) for moment_index in range(3)]
            for layers in layers_and_moments:
                weights, bias = layers[-1]
                layers[-1] = pad_array(weights, n_classes, axis=1), pad_array(bias, n_classes)
            self.set_layers(*layers_and_moments)
        if n_features > self.n_features:
            self._reserve_features(n_features)

    def _reserve_features(self, n_features: int) -> None:
        self.input_weights = reserve_capacity(self.input_weights, n_features, axis=1)
        self.n_features = n_features

    def widen_hidden_layers(self, max_parameters: int, rng: np.random.Generator) -> None:
        """Widen each hidden layer by 50% with Net2Net, unless the net would exceed `max_parameters`."""
        layers = self.get_layers()
        for layer, width in enumerate(self.layer_widths[:-1].tolist()):
            layers = net2net.widen(layers, layer, width + (width + 1) // 2, rng)
        parameter_count = sum(weights.size + bias.size for weights, bias in layers)
        if len(layers) > 1 and parameter_count <= max_parameters:
            self.set_layers(layers)

    def apply_input_rescaling(self, gain: Array, shift: Array) -> None:
        """Adjust the first layer to `new_input = old_input * gain + shift`, so that the logits do not change."""
        if self.n_classes:
            weights, bias = self.get_layers()[0]
            feature_count = min(len(weights), len(gain))
            weights = weights[:feature_count]
            weights /= gain[:feature_count, None]
            bias -= np.einsum("f,fu->u", shift[:feature_count], weights)

    @property
    def is_inference_only(self) -> bool:
        """Whether the net has parameters but no Adam state."""
        return len(self.flat_parameters) == 1 and self.n_classes > 0

    def copy(self, inference_only: bool = False) -> Self:
        """Return an independent net. With `inference_only` it omits the Adam state, two thirds of the memory."""
        duplicate = copy.copy(self)
        copied_length = 1 if inference_only else 3
        duplicate.input_weights = self.input_weights[:copied_length].copy()
        duplicate.flat_parameters = self.flat_parameters[:copied_length].copy()
        return duplicate

    def copy_from(self, other: Net, inference_only: bool = False) -> None:
        """Replace this net's state with that of `other.copy(inference_only)`."""
        self.__setstate__(other.copy(inference_only).__getstate__())


def split_layers(input_weights: Any, flat_parameters: Any, widths: list[int]) -> list[tuple[Any, Any]]:
    """Return `(weights, bias)` views for each layer of arrays or tensors in the layout of `MultilayerPerceptron`."""
    layers = [(input_weights, flat_parameters[: widths[0]])]
    weight_start = widths[0]
    for input_width, width in itertools.pairwise(widths):
        bias_start = weight_start + input_width * width
        weights = flat_parameters[weight_start:bias_start].reshape(input_width, width)
        layers.append((weights, flat_parameters[bias_start : bias_start + width]))
        weight_start = bias_start + width
    return layers


def initialize_layers(sizes: list[int], rng: np.random.Generator) -> Layers:
    """Draw layers for the input, hidden and output `sizes` from the initial distribution of `torch.nn.Linear`."""
    layers = []
    for input_width, width in itertools.pairwise(sizes):
        bound = max(input_width, 1) ** -0.5
        weights = rng.uniform(-bound, bound, (input_width, width))
        bias = rng.uniform(-bound, bound, width)
        layers.append((weights, bias))
    return layers
