"""Snapshots that released versions wrote. The files in tests/snapshots must never be regenerated."""

import base64
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from liquid_stream import LiquidClassifier, snapshot
from tests.service.processor_harness import ProcessorHarness
from tests.streams import compute_accuracy, decompress_snapshot, generate_blobs, train_in_batches

FIXTURE_DIRECTORY = Path(__file__).parent / "snapshots"
ADDED_LEARNER_NAMES = {"boosting", "embedding", "factorization", "bayes", "persistence"}
FORMAT_2_MODELS = ["default", "two-learners", "module", "student-expert", "kbat", "full-ensemble", "single-learner"]


def load_format_2(name):
    """Return the model, and the rows and predictions that release e5cac23 stored with it."""
    module = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
    with zipfile.ZipFile(FIXTURE_DIRECTORY / f"{name}-2.zip") as archive:
        data = archive.read("model.liquid")
        expected = json.loads(archive.read("expected.json"))
    assert data.startswith(b"LIQUID\0\2")
    return LiquidClassifier.from_bytes(data, module=module if name == "module" else None), expected


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_predicts_as_stored_and_keeps_learning(name):
    model, expected = load_format_2(name)
    X = expected["X"]
    y = expected["y"]
    for loaded in model, LiquidClassifier.from_bytes(model.to_bytes(), module=model.module):
        np.testing.assert_allclose(loaded.predict_proba_many(X), expected["probabilities"], atol=1e-4)
        assert loaded.predict_many(X).tolist() == expected["predictions"]
        added_learners = dict.fromkeys(loaded.learner_weights.keys() & ADDED_LEARNER_NAMES, 0)
        assert loaded.learner_weights == pytest.approx(expected["learner_weights"] | added_learners)
        for attribute in "labels", "rows_learned", "kinds", "students", "experts", "drifts":
            assert json.loads(json.dumps(getattr(loaded, attribute))) == expected[attribute]
    assert compute_accuracy(train_in_batches(model, X[:128], y[:128]), X[128:], y[128:]) > 0.9
    assert model.rows_learned == expected["rows_learned"] + 128


def test_learner_absent_from_snapshot_starts_with_zero_weight_and_then_trains():
    model, expected = load_format_2("two-learners")
    state = snapshot.unpack_snapshot(model.to_bytes())
    state["settings"]["mechanism"]["learners"] = None  # as if the other learners had been added by a later release
    upgraded = LiquidClassifier.from_bytes(snapshot.pack_snapshot(state, {}))
    assert upgraded.predict_proba_many(expected["X"]).equals(model.predict_proba_many(expected["X"]))
    assert upgraded.learner_weights["forest"] == 0
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(6000, 6))).add_prefix("x")
    y = np.where(X["x0"] * X["x1"] > 0, 2, 3)
    assert compute_accuracy(train_in_batches(upgraded, X[:5000], y[:5000]), X[5000:], y[5000:]) > 0.9
    assert sum(upgraded.learner_weights[name] for name in ("detrended", "forest", "discriminant")) > 0.05


def iter_key_paths(value, prefix):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iter_key_paths(item, f"{prefix}.{key}")
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from iter_key_paths(item, f"{prefix}[]")
    else:
        yield prefix


def test_saved_key_paths_match_the_checked_in_list(tmp_path):
    """A difference is a format change: add it to the migration from the last released format, then edit the list."""
    key_paths = set()
    for name in FORMAT_2_MODELS:
        key_paths.update(iter_key_paths(snapshot.unpack_snapshot(load_format_2(name)[0].to_bytes()), "model"))
    fast_model = train_in_batches(LiquidClassifier(preset="fast", seed=0), *generate_blobs([0, 1], 32))
    key_paths.update(iter_key_paths(snapshot.unpack_snapshot(fast_model.to_bytes()), "model"))
    harness = ProcessorHarness(tmp_path)
    harness.send_records([("events", {"id": 1}, 0), ("labels", {"id": 1, "label": True}, 1)])
    extra = snapshot.read_extra(harness.state.create_snapshot(1).data)
    extra["service"]["partial_step"] = json.loads(base64.b64decode(extra["service"]["partial_step"]))
    key_paths.update(iter_key_paths(extra, "extra"))
    assert sorted(key_paths) == (FIXTURE_DIRECTORY / "key_paths.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["territories", "student-expert"])
def test_format_1_predicts_as_stored_and_keeps_learning(name):
    model = LiquidClassifier.load(FIXTURE_DIRECTORY / f"{name}-1.liquid")
    expected = pd.read_csv(FIXTURE_DIRECTORY / f"{name}-1.csv")
    probabilities = model.predict_proba_many(expected.filter(like="x"))
    np.testing.assert_allclose(probabilities, expected.filter(like="class"), atol=1e-3)
    X, y = generate_blobs([4, 5], 3000, feature_count=50)
    assert compute_accuracy(train_in_batches(model, X, y), X, y) > 0.95


def test_format_1_with_categories_and_dates_predicts_as_stored_and_keeps_learning():
    """Format 1 was case-sensitive: the column `grade` has High and high, and the classes include Spam and spam."""
    model = LiquidClassifier.load(FIXTURE_DIRECTORY / "events-1.liquid")
    expected = pd.read_csv(FIXTURE_DIRECTORY / "events-1.csv")
    X = expected.drop(columns=expected.filter(like="class").columns)
    for rows in X, X.astype({"born": "M8[s]"}):
        np.testing.assert_allclose(model.predict_proba_many(rows), expected.filter(like="class"), atol=1e-3)
    assert b"example.org" not in decompress_snapshot(model.to_bytes())
    y = model.predict_many(X)
    for start in range(2000, 3000, 40):
        model.learn_many(X.assign(sequence=range(start, start + 40)), y)
    assert compute_accuracy(model, X, y) > 0.95
    assert (model.labels, model.rows_learned) == (("ham", "Spam", "spam"), 2120)
    kinds = dict.fromkeys(["email", "grade", "plan"], "category")
    assert model.kinds == kinds | {"amount": "number", "born": "date", "sequence": "clock"}


def test_every_older_format_has_a_migration():
    assert list(snapshot.migrations.MIGRATIONS) == list(range(1, snapshot.format.FORMAT_VERSION))
