"""Small streams for the library's tests."""

from compression import zstd

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits


def load_shuffled_digits(seed=0):
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(y))
    return pd.DataFrame(X[order], columns=[f"p{i}" for i in range(64)]), pd.Series(y[order])


def generate_blobs(classes, row_count, seed=0, feature_count=6):
    """Return (X, y) from well-separated Gaussian classes, whose means do not depend on `seed`."""
    rng = np.random.default_rng(seed)
    y = rng.choice(list(classes), row_count)
    class_means = np.random.default_rng(99).normal(0, 4, (100, feature_count))
    X = class_means[y] + rng.normal(size=(row_count, feature_count))
    return pd.DataFrame(X, columns=[f"x{i}" for i in range(feature_count)]), pd.Series(y)


def train_in_batches(model, X, y, batch_size=32):
    for start in range(0, len(y), batch_size):
        model.learn_many(X[start : start + batch_size], y[start : start + batch_size])
    return model


def compute_accuracy(model, X, y):
    return float(np.mean(np.asarray(model.predict_many(X)) == np.asarray(y)))


def decompress_snapshot(data):
    """Return the decompressed zstd frames that follow the 48-byte header of a snapshot."""
    return zstd.decompress(data[48:])
