"""Build `LearnerInputs` from arrays, and call a learner on them."""

import numpy as np

from liquid_stream.learners.base import LearnerInputs
from liquid_stream.schema.block import NUMBER_ROLE, TOKEN_DTYPE, Block


def compute_keys(ids):
    """Hash an array of shape (n_rows, n_columns) to odd keys, which differ between the columns."""
    bits = (ids * ids.shape[1] + np.arange(ids.shape[1]) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits >> np.uint64(2)).astype(np.int64) | 1


def create_tokens(ids):
    """Return one whole-cell token per entry of `ids`, of shape (n_rows, n_columns). The tokens have no features."""
    tokens = np.zeros(ids.size, TOKEN_DTYPE)
    tokens["row"], tokens["column"] = np.indices(ids.shape).reshape(2, -1)
    tokens["key"] = compute_keys(ids).ravel()
    tokens["cell_fraction"] = 1
    tokens["feature_index"] = -1
    return tokens


def create_inputs(X=None, ids=None, feature_indices=None):
    """Return inputs with the numeric features `X` and the category columns `ids`. Either may be omitted."""
    X = np.zeros((len(ids), 0)) if X is None else X
    ids = np.zeros((len(X), 0), int) if ids is None else ids
    feature_indices = np.arange(X.shape[1]) if feature_indices is None else np.array(feature_indices, np.int64)
    block = Block(feature_indices, X.T.astype(np.float32, order="C"), create_tokens(ids))
    feature_roles = np.full(feature_indices.max(initial=-1) + 1, NUMBER_ROLE, np.int8)
    return LearnerInputs(block, feature_roles, np.zeros((len(X), 0), np.float32))


def learn_rows(learner, inputs, y, n_classes, w=None, block_size=32):
    """Train `learner` on consecutive blocks of `block_size` rows, and return it."""
    w = np.ones(len(y)) if w is None else w
    feature_indices, values, tokens = inputs.fixed_scale_block
    token_rows = tokens["row"].copy()
    for start in range(0, len(y), block_size):
        rows = slice(start, start + block_size)
        block_tokens = tokens[slice(*np.searchsorted(token_rows, [rows.start, rows.stop]))].copy()
        block_tokens["row"] -= start
        block = Block(feature_indices, values[:, rows].copy(), block_tokens)
        learner.learn_block(
            LearnerInputs(block, inputs.feature_roles, inputs.points[rows]), y[rows], w[rows], n_classes
        )
    return learner


def compute_scores(learner, inputs, n_classes):
    """Return scores of shape (n_channels, n_rows, n_classes)."""
    scores = np.zeros((len(learner.score_channels), len(inputs.points), n_classes), np.float32)
    learner.compute_scores(inputs, scores)
    return scores
