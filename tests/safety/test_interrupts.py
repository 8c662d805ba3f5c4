"""A signal leaves the model usable. After any other exception during an update, later calls raise."""

import copy
import itertools
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from liquid_stream import KBAT, InconsistentModelError, InputError, LiquidClassifier
from liquid_stream.delegation.territories.trainer import TerritoryTrainer
from liquid_stream.numerics import interrupts
from liquid_stream.schema.schema import Schema
from tests.safety.models import MODEL_FACTORIES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A process that was started in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_block(monkeypatch, block_index, signal_count=1):
    """Raise SIGINT in the middle of the update for the block at `block_index`."""
    original = Schema.build_unmasked_block
    block_indices = itertools.count()

    def build_unmasked_block(*args):
        block = original(*args)
        if next(block_indices) == block_index:
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)
        return block

    monkeypatch.setattr(Schema, "build_unmasked_block", build_unmasked_block)


def test_models_stay_accurate_after_signals_at_random_times():
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.safety.interrupt_worker"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.split()) == (0, list(MODEL_FACTORIES)), result.stderr


def test_interrupted_batch_equals_its_first_blocks_and_can_be_resumed(monkeypatch):
    X, y = generate_blobs(range(3), 1280)
    expected = LiquidClassifier(seed=0)
    model = LiquidClassifier(seed=0)
    expected.learn_many(X, y)
    interrupt_block(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        model.learn_many(X, y)
    assert model.rows_learned == 3 * 128
    model.learn_many(X[model.rows_learned :], y[model.rows_learned :])
    assert model.predict_proba_many(X).equals(expected.predict_proba_many(X))


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_interrupt_before_a_class_is_reached_leaves_a_usable_model(monkeypatch, model_name):
    X, y = generate_blobs(range(3), 3000)
    order = np.argsort(y != 1, kind="stable")
    model = MODEL_FACTORIES[model_name]()
    interrupt_block(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        model.learn_many(X.iloc[order], y.iloc[order])
    assert 0 < model.rows_learned < len(y)
    np.testing.assert_allclose(model.predict_proba_many(X).sum(axis=1), 1, atol=1e-5)
    assert compute_accuracy(train_in_batches(model, X, y), X, y) > 0.95


def test_handler_can_save_the_model_and_let_learning_continue(monkeypatch):
    X, y = generate_blobs(range(3), 1280)
    model = LiquidClassifier(seed=0)
    snapshots = []
    signal.signal(signal.SIGINT, lambda *_: snapshots.append(model.to_bytes()))
    interrupt_block(monkeypatch, 2)
    model.learn_many(X, y)
    (saved,) = map(LiquidClassifier.from_bytes, snapshots)
    assert (saved.rows_learned, model.rows_learned) == (384, 1280)
    assert compute_accuracy(saved, X, y) > 0.95


def test_repeated_sigint_ends_a_hung_update(monkeypatch):
    model = LiquidClassifier(seed=0)
    monkeypatch.setattr(interrupts, "FORCE_INTERRUPT_SECONDS", 1e-12)
    interrupt_block(monkeypatch, 0, signal_count=2)
    with pytest.raises(KeyboardInterrupt):
        model.learn_many(*generate_blobs(range(3), 100))
    with pytest.raises(InconsistentModelError):
        model.predict_one({})


@pytest.mark.parametrize("is_row_by_row", [False, True])
def test_exception_in_a_kernel_callback_makes_later_calls_raise(monkeypatch, is_row_by_row):
    def raise_memory_error(self, *args):
        raise MemoryError

    X, y = generate_blobs(range(3), 2000)
    model = train_in_batches(LiquidClassifier(seed=0), X[:100], y[:100])
    frozen = model.frozen()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(TerritoryTrainer, "_refit_preprocessing", raise_memory_error)
        if is_row_by_row:
            for row, label in zip(X.to_dict("records"), y, strict=True):
                model.learn_one(row, label)
        else:
            model.learn_many(X, y)
    for use_model in (
        lambda: model.predict_many(X),
        lambda: model.predict_one({}),
        lambda: model.learn_many(X, y),
        lambda: model.learned,
        lambda: pickle.dumps(model),
        lambda: copy.deepcopy(model),
        model.to_bytes,
        model.frozen,
    ):
        with pytest.raises(InconsistentModelError, match="partly updated"):
            use_model()
    assert compute_accuracy(frozen, X, y) > 0.95
    assert compute_accuracy(train_in_batches(model.clone(), X, y), X, y) > 0.95


def test_exception_in_a_user_metric_makes_later_calls_raise():
    model = LiquidClassifier(KBAT(metric=lambda y_true, y_pred: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        model.learn_many(*generate_blobs(range(3), 100))
    with pytest.raises(InconsistentModelError):
        model.predict_one({})


def test_rejected_input_leaves_the_model_unchanged():
    X, y = generate_blobs(range(3), 200)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    expected = model.to_bytes()
    with pytest.raises(InputError):
        model.learn_many(X.assign(x0="not a number"), y)
    with pytest.raises(ValueError, match="unknown-kind"):
        model.columns = {"x0": "unknown-kind"}
    model.learn_many(X, y, 0)
    assert model.to_bytes() == expected
