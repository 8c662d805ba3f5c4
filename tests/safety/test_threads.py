"""Concurrent calls on one model return the results of some sequential order of those calls."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from liquid_stream import LiquidClassifier
from liquid_stream.numerics.parallel import map_on_two_threads
from tests.safety.models import MODEL_FACTORIES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

X, y = generate_blobs(range(3), 320)
ROWS = X.to_dict("records")
READERS = [
    lambda model: model.predict_many(X[:32]).tolist(),
    lambda model: model.predict_proba_many(X[:32]).idxmax(axis=1).tolist(),
    lambda model: [model.predict_one(row) for row in ROWS[:32]],
    lambda model: pickle.loads(pickle.dumps(model)).predict_many(X[:32]).tolist(),
    lambda model: copy.deepcopy(model).predict_many(X[:32]).tolist(),
]
LIQUID_READERS = [
    lambda model: model.explain_many(X[:32]).predictions,
    lambda model: model.frozen().predict_many(X[:32]).tolist(),
    lambda model: LiquidClassifier.from_bytes(model.to_bytes()).predict_many(X[:32]).tolist(),
]


def learn_growing_stream(model):
    """Train on a stream whose new columns and classes make the model reallocate its arrays."""
    for step in range(30):
        batch, labels = generate_blobs(range(3 + step // 5), 32, seed=step)
        model.learn_many(batch.assign(**{f"extra{step}": 0.0}), labels)
        for row, label in zip(ROWS[:4], y, strict=False):
            model.learn_one(row, label)
    return model


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_concurrent_readers_predict_correctly_and_do_not_affect_training(model_name):
    model = train_in_batches(train_in_batches(MODEL_FACTORIES[model_name](), X, y), X, y)
    expected = learn_growing_stream(copy.deepcopy(model))
    is_liquid = isinstance(model, LiquidClassifier)
    readers = READERS + LIQUID_READERS if is_liquid else READERS

    def read_until_learned():
        while True:
            for read in readers:
                assert np.mean(read(model) == y[:32]) > 0.9
            if is_liquid:
                assert {reason.column for reason in model.reasons_one(ROWS[0])} <= set(model.kinds)
                assert sum(model.weights) == len(model.learned) == model.n_voters
            if training_future.done():
                return

    with ThreadPoolExecutor(3) as pool:
        training_future = pool.submit(learn_growing_stream, model)
        for future in [pool.submit(read_until_learned) for _ in range(2)] + [training_future]:
            future.result()
    assert model.predict_proba_many(X).equals(expected.predict_proba_many(X))


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_two_threads_learn_every_row(model_name):
    model = MODEL_FACTORIES[model_name]()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(learn_growing_stream, [model] * 2))
    assert model.rows_learned == 2 * 30 * 36
    assert compute_accuracy(model, X, y) > 0.95


def test_concurrent_predictions_do_not_corrupt_the_prediction_cache():
    model = LiquidClassifier(seed=0)
    expected = LiquidClassifier(seed=0)
    batches = [generate_blobs(range(3), 32, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(2) as pool:
        for batch, labels in batches:
            inputs = [batch, batch + 3]
            for rows, result in zip(inputs, list(pool.map(model.predict_proba_many, inputs)), strict=True):
                assert result.equals(expected.predict_proba_many(rows))
            model.learn_many(batch, labels)
            expected.learn_many(batch, labels)
    assert model.to_bytes() == expected.to_bytes()


def test_frozen_copy_takes_no_lock():
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    frozen = model.frozen()
    with ThreadPoolExecutor(1) as pool, model._lock.mutex, frozen._lock.mutex:
        assert pool.submit(compute_accuracy, frozen, X, y).result(timeout=120) > 0.95


def test_failed_parallel_work_does_not_outlive_the_call():
    has_started = threading.Event()
    has_returned = threading.Event()
    wait_results = []

    def run_task(index):
        if index == 0:
            has_started.wait(1)
            raise MemoryError
        has_started.set()
        wait_results.append(has_returned.wait(0.1))

    with pytest.raises(MemoryError):
        map_on_two_threads(run_task, [0, 1])
    has_returned.set()
    assert wait_results == ([False] if has_started.is_set() else [])
