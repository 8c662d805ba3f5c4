"""A net that runs in torch: on another device, or with a user-supplied module in place of the hidden layers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adam import adam

from ...errors import InputError
from ...numerics.arrays import Array, pad_array
from ...numerics.parallel import get_cpu_quota
from ...schema.block import Block
from .net import Layers, Net, split_layers
from .perceptron import BETA1, BETA2, EPSILON

_ADAM_OPTIONS: dict[str, Any] = {
    "beta1": BETA1,
    "beta2": BETA2,
    "eps": EPSILON,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class TorchNet(Net):
    """A net that is trained by autograd. Its state has the layout of `Net`, so a snapshot loads on any device.

    `input_weights` and `flat_parameters` are updated as tensors on the device. They are copied back to the host only
    when their shape or scale changes, or when the state is exported.

    Attributes
    ----------
    device : torch.device
    module : torch.nn.Module or None
        A copy of the user's module. If there is one, the inherited parameters are only the output layer, and
        `n_features` is the number of the module's outputs.
    moments : list of tensors of shape (2, *parameter.shape)
        Adam's two moments for each trainable parameter of the module.
    gain, shift : arrays of shape (n_module_inputs,)
        The accumulated input rescaling. It cannot be folded into the module's weights, so it is inverted on the inputs.
    seed : int
        Seeds the module's random operations, such as dropout.
    """

    def __init__(self, hidden: tuple[int, ...], module: nn.Module | None, device: str) -> None:
        if not isinstance(module, nn.Module | None):
            raise TypeError(f"module must be a torch.nn.Module, not {module!r}")
        super().__init__(hidden if module is None else ())
        try:
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"device {device!r} cannot be used: {error}") from None
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_quota()))
        self.module = module and copy.deepcopy(module).to(self.device).eval()
        self.moments = [
            torch.zeros((2, *parameter.shape), device=self.device) for parameter in self._get_trainable_parameters()
        ]
        self.gain = np.ones(0, np.float32)
        self.shift = np.zeros(0, np.float32)
        self.seed = 0
        self._uses_torch = True
        self._tensors: tuple[Tensor, Tensor] | None = None

    def _get_trainable_parameters(self) -> list[Tensor]:
        if self.module is None:
            return []
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def _get_device_tensors(self) -> tuple[Tensor, Tensor]:
        """Return `input_weights` and `flat_parameters` as tensors on the device."""
        if self._tensors is None:
            self._tensors = (
                torch.from_numpy(self.input_weights).to(self.device),
                torch.from_numpy(self.flat_parameters).to(self.device),
            )
        return self._tensors

    def _get_host_arrays(self) -> tuple[Array, Array]:
        """Return the current values of `input_weights` and `flat_parameters` as arrays."""
        if self._tensors is None:
            return self.input_weights, self.flat_parameters
        input_weights, flat_parameters = self._tensors
        return input_weights.cpu().numpy(), flat_parameters.cpu().numpy()

    def _move_to_host(self) -> None:
        if self._tensors is not None:
            self.input_weights, self.flat_parameters = self._get_host_arrays()
            self._tensors = None

    def _run_forward_pass(self, input_weights: Tensor, flat_parameters: Tensor, inputs: Tensor) -> Tensor:
        """Return the logits of `inputs`, given the rows of the input weights that correspond to its columns."""
        activations = inputs if self.module is None else self.module(inputs).flatten(1)
        layers = split_layers(input_weights, flat_parameters, self.layer_widths.tolist())
        for layer, (weights, bias) in enumerate(layers):
            activations = torch.addmm(bias, activations.relu() if layer else activations, weights)
        return activations

    def _create_input_tensors(self, block: Block) -> tuple[Tensor, Tensor]:
        """Return the inputs, with shape (n_rows, n_inputs), and the indices of the input weights that they use."""
        known_feature_count = self.n_features if self.module is None else len(self.gain)
        is_known = block.feature_indices < known_feature_count
        feature_indices = block.feature_indices[is_known]
        values = block.values[is_known]
        if self.module is not None:
            dense_values = np.zeros((known_feature_count, values.shape[1]), np.float32)
            dense_values[feature_indices] = values
            values = (dense_values - self.shift[:, None]) / self.gain[:, None]
            feature_indices = np.arange(self.n_features)
        return torch.from_numpy(values.T.copy()).to(self.device), torch.from_numpy(feature_indices).to(self.device)

    @torch.no_grad()
    def compute_logits(self, block: Block) -> Array:
        input_weights, flat_parameters = self._get_device_tensors()
        inputs, weight_indices = self._create_input_tensors(block)
        return self._run_forward_pass(input_weights[0, weight_indices], flat_parameters[0], inputs).cpu().numpy()

    def learn_block(
        self, block: Block, y: Array, w: Array, logit_offsets: Array, step_count: int, learning_rate: float
    ) -> float:
        input_weights, flat_parameters = self._get_device_tensors()
        inputs, weight_indices = self._create_input_tensors(block)
        targets = torch.tensor(y, device=self.device)
        sample_weights = torch.tensor(w.astype(np.float32), device=self.device)
        offsets = torch.tensor(pad_array(logit_offsets, self.n_classes), device=self.device)
        used_weights = input_weights[:, weight_indices]  # a copy, which is written back below
        parameters = [
            used_weights[0].detach().requires_grad_(),
            flat_parameters[0].detach().requires_grad_(),
            *self._get_trainable_parameters(),
        ]
        moments = [used_weights[1:], flat_parameters[1:], *self.moments]
        error_sum = torch.zeros((), device=self.device)
        with self._use_training_mode(len(y) // step_count):
            for step in range(step_count):
                rows = slice(step * len(y) // step_count, (step + 1) * len(y) // step_count)
                logits = self._run_forward_pass(parameters[0], parameters[1], inputs[rows]) + offsets
                losses = functional.cross_entropy(logits, targets[rows], reduction="none")
                loss = (losses * sample_weights[rows]).mean()
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
                with torch.no_grad():
                    error_sum += (1 - (-losses).exp()).sum()
                    self._apply_adam_update(parameters, list(gradients), moments, learning_rate)
        input_weights[:, weight_indices] = used_weights
        return float(error_sum)

    def _apply_adam_update(
        self, parameters: list[Tensor], gradients: list[Tensor], moments: list[Tensor], learning_rate: float
    ) -> None:
        first_moments = [moment_pair[0] for moment_pair in moments]
        second_moments = [moment_pair[1] for moment_pair in moments]
        step_counts = [torch.tensor(float(self.step_count)) for _ in parameters]
        adam(parameters, gradients, first_moments, second_moments, [], step_counts, lr=learning_rate, **_ADAM_OPTIONS)
        self.step_count += 1

    @contextlib.contextmanager
    def _use_training_mode(self, batch_size: int) -> Iterator[None]:
        """Enable training mode, with random operations seeded by `seed`. The global generator is restored on exit.

        Frozen submodules stay in evaluation mode, and so does batch normalisation if `batch_size` is below 2.
        """
        is_cuda = self.device.type == "cuda"
        with torch.enable_grad(), torch.random.fork_rng([self.device] if is_cuda else []):
            if self.module is not None:
                generators = torch.cuda.default_generators if is_cuda else [torch.default_generator]
                generators[self.device.index or 0].manual_seed(self.seed + self.step_count)
                for submodule in self.module.train().modules():
                    is_frozen = {parameter.requires_grad for parameter in submodule.parameters()} == {False}
                    if is_frozen or (batch_size < 2 and isinstance(submodule, nn.modules.batchnorm._BatchNorm)):
                        submodule.eval()
            try:
                yield
            finally:
                if self.module is not None:
                    self.module.eval()

    def validate_feature_count(self, n_features: int) -> None:
        if self.module is not None:
            self._count_module_outputs(n_features)

    @torch.no_grad()
    def _count_module_outputs(self, n_features: int) -> int:
        """Return the module's number of outputs. Raise `InputError` if it cannot accept `n_features` features."""
        assert self.module is not None
        if len(self.gain) not in (0, n_features):
            raise InputError(f"module takes {len(self.gain)} features, but this batch would give it {n_features}")
        try:
            return int(self.module(torch.zeros(2, n_features, device=self.device)).flatten(1).shape[1])
        except RuntimeError as error:
            raise InputError(f"module cannot take rows of {n_features} features: {error}") from error

    def prepare_training(self, n_features: int, n_classes: int, rng: np.random.Generator) -> None:
        if self.module is not None:
            if not self.n_classes:
                self.n_features = self._count_module_outputs(n_features)
                self.seed = int(rng.integers(2**62))
                self.gain = np.ones(n_features, np.float32)
                self.shift = np.zeros(n_features, np.float32)
            n_features = self.n_features
        super().prepare_training(n_features, n_classes, rng)

    def _reserve_features(self, n_features: int) -> None:
        self._move_to_host()
        super()._reserve_features(n_features)

    def get_layers(self, moment_index: int = 0) -> Layers:
        self._move_to_host()
        return super().get_layers(moment_index)

    def apply_input_rescaling(self, gain: Array, shift: Array) -> None:
        if self.module is None:
            super().apply_input_rescaling(gain, shift)
        elif self.n_classes:
            self.gain = self.gain * gain
            self.shift = self.shift * gain + shift

    def copy(self, inference_only: bool = False) -> Self:
        """Return a deep copy. It always has the Adam state, whose step count the module's moments share."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["input_weights"], state["flat_parameters"] = self._get_host_arrays()
        state["_tensors"] = None
        return state

    def get_state(self) -> dict[str, Any]:
        self._move_to_host()
        if self.module is None:
            return super().get_state()
        return super().get_state() | {
            "module": {name: tensor.cpu().numpy() for name, tensor in self.module.state_dict().items()},
            "moments": [moment_pair.cpu().numpy() for moment_pair in self.moments],
            "gain": self.gain,
            "shift": self.shift,
            "seed": self.seed,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self.module is not None:
            self.module.load_state_dict({name: torch.from_numpy(array) for name, array in state["module"].items()})
            self.moments = [torch.from_numpy(moment_pair).to(self.device) for moment_pair in state["moments"]]
            self.gain = state["gain"]
            self.shift = state["shift"]
            self.seed = state["seed"]
