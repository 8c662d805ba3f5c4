"""Function-preserving growth of a net."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream.learners.nets.net2net import deepen, widen


def create_random_net(sizes, rng, dtype=np.float64):
    return [(rng.normal(size=(a, b)).astype(dtype), rng.normal(size=b).astype(dtype)) for a, b in pairwise(sizes)]


def compute_outputs(layers, x):
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight + bias, 0)
    return x @ layers[-1][0] + layers[-1][1]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 8), min_size=3, max_size=5),
    steps=st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.integers(0, 20)), min_size=1, max_size=5),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 1000),
)
def test_any_growth_sequence_preserves_outputs(sizes, steps, dtype, seed):
    rng = np.random.default_rng(seed)
    net = grown_net = create_random_net(sizes, rng, dtype)
    x = rng.normal(size=(20, sizes[0]))
    expected = compute_outputs(net, x)
    widths = sizes[1:]
    for should_widen, layer_choice, added_units in steps:
        layer = layer_choice % (len(grown_net) - 1)
        if should_widen:
            widths[layer] += added_units
            grown_net = widen(grown_net, layer, widths[layer], rng)
        else:
            widths.insert(layer, widths[layer])
            grown_net = deepen(grown_net, layer)
    assert [len(bias) for _, bias in grown_net] == widths
    assert all(array.dtype == dtype and array.flags.c_contiguous for pair in grown_net for array in pair)
    np.testing.assert_allclose(compute_outputs(grown_net, x), expected, atol=1000 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(compute_outputs(net, x), expected)


def test_copied_units_have_linearly_independent_outgoing_weights():
    rng = np.random.default_rng(0)
    _, (outgoing, _) = widen(create_random_net([3, 2, 4], rng), 0, 6, rng)
    assert np.linalg.matrix_rank(outgoing) == 4


@pytest.mark.parametrize("layer", [-1, 1, 5])
def test_invalid_hidden_layer_index_raises(layer):
    rng = np.random.default_rng(0)
    net = create_random_net([3, 2, 4], rng)
    with pytest.raises(ValueError, match=f"no hidden layer {layer}"):
        widen(net, layer, 9, rng)
    with pytest.raises(ValueError, match=f"no hidden layer {layer}"):
        deepen(net, layer)


def test_widening_to_a_smaller_width_raises():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="has 2 units"):
        widen(create_random_net([3, 2, 4], rng), 0, 1, rng)
