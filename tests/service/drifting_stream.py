"""A small drifting stream, and reference models that have learned each of its rows exactly once."""

import numpy as np

from liquid_service.client import encode_json
from liquid_service.training.model_updater import STEP_ROWS
from liquid_stream import LiquidClassifier

CLASS_MEANS = {"ant": (0, 0, 0), "bee": (4, 0, 1), "cow": (0, 4, 2), "dog": (4, 4, 3)}
PROBE_ROWS = [dict(zip("abc", map(float, mean), strict=True)) for mean in CLASS_MEANS.values()]


def generate_batch(batch_index, row_count=16):
    """Return the rows and labels of one batch. The pair of classes changes every 20 batches."""
    rng = np.random.default_rng(batch_index)
    first_class_index = batch_index // 20 % 2 * 2
    y = rng.choice(list(CLASS_MEANS)[first_class_index : first_class_index + 2], row_count).tolist()
    X = [dict(zip("abc", rng.normal(CLASS_MEANS[label], 0.7).round(3).tolist(), strict=True)) for label in y]
    return X, y


def encode_batch(batch_index):
    return encode_json(*generate_batch(batch_index))


def train_reference_model(batches, **settings):
    """Train a new model on `batches` in order. Each element is a batch index or an (X, y) pair."""
    model = LiquidClassifier(seed=0, **settings)
    for batch in batches:
        X, y = generate_batch(batch) if isinstance(batch, int) else batch
        model.predict_learn_many(X, y)
    return model


def generate_labelled_rows(batch_indices):
    """Return the (x, y) pairs of the batches, as one list."""
    return [pair for batch_index in batch_indices for pair in zip(*generate_batch(batch_index), strict=True)]


def train_reference_model_on_events(labelled_rows):
    """Train a new model on (x, y) pairs in steps of `STEP_ROWS`, as the service does with events."""
    batches = []
    for start in range(0, len(labelled_rows), STEP_ROWS):
        X, y = zip(*labelled_rows[start : start + STEP_ROWS], strict=True)
        batches.append((list(X), list(y)))
    return train_reference_model(batches)


def assert_serves_model(service, model):
    """Wait until `service` has learned as many rows as `model`, and assert that their probabilities are identical."""
    service.wait_for_status(rows_learned=model.rows_learned)
    response = service.post_and_parse("/predict", {"X": PROBE_ROWS})
    assert response["probabilities"] == model.explain_many(PROBE_ROWS).probabilities.tolist()
