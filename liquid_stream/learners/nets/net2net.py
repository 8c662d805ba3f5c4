"""Net2Net: grow a ReLU net without changing its function (Chen, Goodfellow and Shlens, 2016).

A net is a sequence of `(weight[inputs, outputs], bias[outputs])` pairs with a ReLU after all but the last.
"""

from collections.abc import Sequence

import numpy as np

Layer = tuple[np.ndarray, np.ndarray]


def widen(layers: Sequence[Layer], layer: int, width: int, rng: np.random.Generator) -> list[Layer]:
    """Add units to a hidden layer.

    Each new unit copies an existing one, and the copies divide its outgoing weights. The fractions are unequal, so that
    the copies get different gradients and diverge in training. Existing units keep their indices.

    Parameters
    ----------
    layers
        The net. It is not modified, and shares its unchanged arrays with the result.
    layer
        The index of the hidden layer, from 0.
    width
        Its new number of units.
    rng
        Draws the units to copy and their fractions.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> net = [(rng.normal(size=(4, 3)), np.zeros(3)), (rng.normal(size=(3, 2)), np.zeros(2))]
    >>> [weight.shape for weight, _ in widen(net, 0, 8, rng)]
    [(4, 8), (8, 2)]

    """
    _validate_hidden_index(layers, layer)
    (incoming, bias), (outgoing, next_bias) = layers[layer : layer + 2]
    if width < len(bias):
        raise ValueError(f"layer {layer} has {len(bias)} units and cannot be widened to {width}")
    copied_units = np.resize(rng.permutation(len(bias)), width - len(bias))
    source_units = np.concatenate([np.arange(len(bias)), copied_units])
    fractions = rng.uniform(0.5, 1.5, (width, len(next_bias)))
    totals = np.zeros(outgoing.shape)
    np.add.at(totals, source_units, fractions)
    fractions /= totals[source_units]
    widened_layer = incoming.take(source_units, axis=1), bias[source_units]
    next_layer = (outgoing[source_units] * fractions).astype(outgoing.dtype), next_bias
    return [*layers[:layer], widened_layer, next_layer, *layers[layer + 2 :]]


def deepen(layers: Sequence[Layer], layer: int) -> list[Layer]:
    """Insert an identity layer after a hidden layer. Its inputs are non-negative, so its ReLU does not change them.

    Parameters
    ----------
    layers
        The net. It is not modified, and shares its arrays with the result.
    layer
        The index of the hidden layer, from 0.

    Examples
    --------
    >>> net = [(np.ones((4, 3)), np.zeros(3)), (np.ones((3, 2)), np.zeros(2))]
    >>> [weight.shape for weight, _ in deepen(net, 0)]
    [(4, 3), (3, 3), (3, 2)]

    """
    _validate_hidden_index(layers, layer)
    weight, bias = layers[layer]
    identity_layer = np.eye(len(bias), dtype=weight.dtype), np.zeros_like(bias)
    return [*layers[: layer + 1], identity_layer, *layers[layer + 1 :]]


def _validate_hidden_index(layers: Sequence[Layer], layer: int) -> None:
    if not 0 <= layer < len(layers) - 1:
        raise ValueError(f"there is no hidden layer {layer}: the net has {max(len(layers) - 1, 0)}, numbered from 0")
