"""`save` and `load` of the three classics."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest

from liquid_stream import Limits, LiquidClassifier, SnapshotError
from liquid_stream.classics import ICaRL, LwF, ProgressiveNet

pytestmark = pytest.mark.parametrize("model_class", [LwF, ICaRL, ProgressiveNet])


def generate_batch(labels, seed, row_count=150):
    """Return rows with numbers, missing values, categories, ids, text and dates, and their labels and weights."""
    rng = np.random.default_rng(seed)
    class_indices = rng.integers(len(labels), size=row_count)
    y = [labels[index] for index in class_indices]
    X = pd.DataFrame(
        {
            "amount": rng.normal(class_indices + 5 * seed) * 10**seed,
            "optional": np.where(rng.random(row_count) < 0.5, rng.normal(size=row_count), np.nan),
            **{f"extra{i}": rng.normal(size=row_count) for i in range(seed)},  # later batches add columns
            "colour": rng.choice(["red", "green", "blue"], row_count),
            "customer": [f"c{number}" for number in rng.integers(200, size=row_count)],
            "note": [f"this is a note about {label} and nothing else" for label in y],
            "time": pd.date_range(f"202{seed}-01-01", periods=row_count, freq="7h"),
        }
    )
    return X, y, rng.uniform(0.5, 2, row_count)


def create_model(model_class):
    options = {"exemplars": 40} if model_class is ICaRL else {}  # small enough that herding runs
    return model_class(hidden=(8, 6), seed=0, **options)


def save_and_load(model, tmp_path):
    path = tmp_path / "model.liquid"
    model.save(path)
    return type(model).load(path)


def assert_same_predictions(loaded, original):
    X = pd.concat([generate_batch("ab", seed, row_count=10)[0] for seed in (0, 1, 4, 7)], ignore_index=True)
    assert (loaded.tasks, loaded.rows_learned) == (original.tasks, original.rows_learned)
    assert loaded.predict_proba_many(X).equals(original.predict_proba_many(X))
    if not isinstance(original, ICaRL):
        for task in range(len(original.tasks)):
            assert loaded.predict_proba_many(X, task=task).equals(original.predict_proba_many(X, task=task))


@pytest.mark.parametrize("saved_after_step", [0, 2, 4, 5], ids=["untrained", "first task", "empty task", "mid-task"])
def test_loaded_model_predicts_and_trains_identically(model_class, saved_after_step, tmp_path):
    # None starts a task, and a list gives the labels of a batch. Task 1 is empty, and task 2 has two batches.
    steps = [None, ["z", "y"], None, None, ["y", 3], ["y", 3, "a"], None, ["z", 7]]
    original = create_model(model_class)
    models = [original]
    for step, labels in enumerate(steps):
        if step == saved_after_step:
            models.append(save_and_load(original, tmp_path))
            assert_same_predictions(models[-1], original)
        for model in models:
            if labels is None:
                model.begin_task()
            else:
                model.learn_many(*generate_batch(labels, seed=step))
        assert_same_predictions(models[-1], original)

    loaded = models[1]
    original.save(tmp_path / "original.liquid")
    loaded.save(tmp_path / "loaded.liquid")
    assert (tmp_path / "loaded.liquid").read_bytes() == (tmp_path / "original.liquid").read_bytes()


def test_load_restores_the_current_parameters(model_class, tmp_path):
    model = model_class(hidden=(5,), rows_per_step=3, limits=Limits(classes=4), seed=np.int64(7))
    model.mutate({"learning_rate": 0.5})
    loaded = save_and_load(model, tmp_path)
    assert loaded._get_params() == model._get_params()
    assert (loaded.hidden, loaded.learning_rate, loaded.limits) == ((5,), 0.5, Limits(classes=4))


def test_load_rejects_the_snapshot_of_another_class(model_class, tmp_path):
    path = tmp_path / "model.liquid"
    for other_class in {LwF, ICaRL, ProgressiveNet, LiquidClassifier} - {model_class}:
        other_class().save(path)
        with pytest.raises(SnapshotError, match=f"saved by {other_class.__name__}, not by {model_class.__name__}"):
            model_class.load(path)
    model_class().save(path)
    with pytest.raises(SnapshotError, match=f"saved by {model_class.__name__}, not by LiquidClassifier"):
        LiquidClassifier.load(path)


def test_load_rejects_pickles_and_truncated_files(model_class, tmp_path):
    path = tmp_path / "model.liquid"
    model_class().save(path)
    for data in (path.read_bytes()[:-1], pickle.dumps(model_class())):
        path.write_bytes(data)
        with pytest.raises(SnapshotError):
            model_class.load(path)


def test_failed_save_preserves_the_previous_file(model_class, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space left on device")

    path = tmp_path / "model.liquid"
    model = create_model(model_class)
    model.save(path)
    model.learn_one({"amount": 1}, "a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match="no space"):
            model.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert model_class.load(path).rows_learned == 0
