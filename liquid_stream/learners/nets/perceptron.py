"""The forward pass, the backward pass and Adam for a ReLU net, as kernels. Tests compare them with torch's autograd."""

import numpy as np

from ..._jit.dispatcher import Matrix, kernel
from ..._jit.gemm import add_product, add_projection
from ..._jit.simd import add_scaled, dot
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, softmax
from ...schema.block import Block

BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8
_ADAM_CHUNK_FEATURES = 64
"""The input weights' gradient is computed and applied for this many features at a time, so that it stays in cache."""


class MultilayerPerceptron(JitStruct):
    """A fully connected ReLU net with its Adam state.

    The first axis of both parameter arrays holds the values, Adam's first moments and Adam's second moments.

    Attributes
    ----------
    input_weights : array of shape (3, feature_capacity, layer_widths[0])
        The first layer's weights.
    flat_parameters : array of shape (3, n_parameters)
        The first layer's bias, then each later layer's weights, of shape (n_inputs, n_outputs), and bias.
    layer_widths : array of shape (n_layers,)
        The number of units in each hidden layer and in the output layer.
    n_features, n_classes : int
    step_count : int
        The number of Adam steps taken.
    """

    input_weights: Array = np.zeros((3, 0, 0), np.float32)
    flat_parameters: Array = np.zeros((3, 0), np.float32)
    layer_widths: Array = np.zeros(0, np.int64)
    n_features = 0
    n_classes = 0
    step_count = 0

    @kernel
    def compute_activations(self, feature_indices: Array, values: Matrix) -> Array:
        """Return the activations of all layers, with shape (n_rows, n_units). The last columns are the logits.

        `values` has shape (len(feature_indices), n_rows).
        """
        parameters = self.flat_parameters
        widths = self.layer_widths
        unit_count = 0
        for width in widths:
            unit_count += width
        activations = np.zeros((values.shape[1], unit_count), np.float32)
        parameter_start = 0
        unit_start = 0
        for layer, width in enumerate(widths):
            unit_stop = unit_start + width
            if layer:
                input_width = widths[layer - 1]
                weight_count = input_width * width
                weights = parameters[0, parameter_start : parameter_start + weight_count].reshape(input_width, width)
                parameter_start += weight_count
                layer_inputs = activations[:, unit_start - input_width : unit_start]
                add_product(activations[:, unit_start:unit_stop], layer_inputs, weights)
            else:
                add_projection(activations[:, :width], feature_indices, values, self.input_weights[0])
            bias = parameters[0, parameter_start : parameter_start + width]
            lower_bound = np.float32(-np.inf if layer == len(widths) - 1 else 0)  # the output layer has no ReLU
            for i in range(len(activations)):
                outputs = activations[i, unit_start:unit_stop]
                for k in range(width):
                    outputs[k] = max(outputs[k] + bias[k], lower_bound)
            parameter_start += width
            unit_start = unit_stop
        return activations

    @kernel
    def backward(self, feature_indices: Array, values: Matrix, activations: Array, learning_rate: float) -> None:
        """Backpropagate a gradient and take one Adam step.

        `activations` is the result of `compute_activations`, with the logits replaced by the loss's gradient with
        respect to them. The hidden activations are overwritten with their gradients.
        """
        self.step_count += 1
        input_weights = self.input_weights
        parameters = self.flat_parameters
        widths = self.layer_widths
        row_count, unit_count = activations.shape
        step_size = learning_rate / (1 - BETA1 ** float(self.step_count))
        bias_correction = (1 - BETA2 ** float(self.step_count)) ** -0.5

        gradient = np.zeros(parameters.shape[1], np.float32)
        weight_start = parameters.shape[1]
        unit_start = unit_count
        for layer in range(len(widths) - 1, -1, -1):
            width = widths[layer]
            input_width = widths[layer - 1] if layer else 0  # the first layer's weights are updated below
            bias_start = weight_start - width
            weight_start = bias_start - input_width * width
            unit_start -= width
            layer_inputs = activations[:, unit_start - input_width : unit_start]
            output_gradients = activations[:, unit_start : unit_start + width]
            add_product(gradient[weight_start:bias_start].reshape(input_width, width), layer_inputs.T, output_gradients)
            weights = parameters[0, weight_start:bias_start].reshape(input_width, width)
            bias_gradient = gradient[bias_start : bias_start + width]
            for i in range(row_count):
                output_gradient = activations[i, unit_start : unit_start + width]
                add_scaled(bias_gradient, 1.0, output_gradient)
                for k in range(input_width):
                    input_gradient = dot(output_gradient, weights[k])
                    relu_derivative = layer_inputs[i, k] > 0
                    layer_inputs[i, k] = input_gradient * relu_derivative
        _apply_adam_update(parameters, 0, gradient, step_size, bias_correction)

        # Only the features in the block are updated, so the cost for sparse input is proportional to its size.
        flat_weights = input_weights.reshape(3, input_weights.size // 3)
        width = widths[0]
        for chunk_start in range(0, len(feature_indices), _ADAM_CHUNK_FEATURES):
            chunk_stop = chunk_start + _ADAM_CHUNK_FEATURES
            features = feature_indices[chunk_start:chunk_stop]
            chunk_gradient = np.zeros((len(features), width), np.float32)
            add_product(chunk_gradient, values[chunk_start:chunk_stop], activations[:, :width])
            if features[-1] - features[0] == len(features) - 1:  # consecutive features
                flat_gradient = chunk_gradient.reshape(chunk_gradient.size)
                _apply_adam_update(flat_weights, features[0] * width, flat_gradient, step_size, bias_correction)
            else:
                for j in range(len(features)):
                    _apply_adam_update(flat_weights, features[j] * width, chunk_gradient[j], step_size, bias_correction)

    @kernel
    def run_training_steps(
        self, block: Block, y: Array, w: Array, logit_offsets: Array, step_count: int, learning_rate: float
    ) -> float:
        """Split the rows into `step_count` equal mini-batches, and take an Adam step on each.

        The loss is the cross-entropy of `logits + logit_offsets` for the class indices `y`, weighted by `w`. Classes
        beyond the length of `logit_offsets` have no offset.

        Returns
        -------
        float
            The sum over the rows of one minus the probability of the true class.
        """
        error_sum = 0.0
        for step in range(step_count):
            start = step * len(y) // step_count
            stop = (step + 1) * len(y) // step_count
            values = block.values[:, start:stop]
            activations = self.compute_activations(block.feature_indices, values)
            for i in range(stop - start):
                gradient = activations[i, activations.shape[1] - self.n_classes :]  # initially the logits
                add_scaled(gradient[: len(logit_offsets)], 1.0, logit_offsets)
                softmax(gradient)
                gradient[y[start + i]] -= 1
                error_sum -= gradient[y[start + i]]
                for k in range(len(gradient)):
                    gradient[k] *= w[start + i] / (stop - start)
            self.backward(block.feature_indices, values, activations, learning_rate)
        return error_sum


@kernel
def _apply_adam_update(state: Array, start: int, gradient: Array, step_size: float, bias_correction: float) -> None:
    """Update the values and both moments in `state[:, start : start + len(gradient)]`.

    `step_size` includes the bias correction of the first moment. `bias_correction` is that of the second moment's root.
    """
    values = state[0, start:]
    first_moments = state[1, start:]
    second_moments = state[2, start:]
    for i in range(len(gradient)):
        g = gradient[i]
        m = np.float32(BETA1) * first_moments[i] + np.float32(1 - BETA1) * g
        v = np.float32(BETA2) * second_moments[i] + np.float32(1 - BETA2) * g * g
        # The moments of a weight with zero gradient must not decay into the subnormal range, which is slow.
        first_moments[i] = m if abs(m) > np.float32(1e-20) else np.float32(0)
        second_moments[i] = max(v, np.float32(1e-30))
        values[i] -= np.float32(step_size) * m / (np.sqrt(v) * np.float32(bias_correction) + np.float32(EPSILON))
