import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream import KBAT, LiquidClassifier, SnapshotError, StudentExpert, Territories, snapshot
from tests.streams import generate_blobs, load_shuffled_digits, train_in_batches

SMALL_MODEL = train_in_batches(LiquidClassifier(hidden=(4,), seed=0), *generate_blobs([0, 1], 64))
SMALL_SNAPSHOT = SMALL_MODEL.to_bytes({"offset": 7})


@pytest.mark.parametrize(
    "mechanism", [Territories(), StudentExpert(window=4), KBAT(2, 4, "f1", "max_diversity")], ids=str
)
@pytest.mark.parametrize(
    "round_trip",
    [lambda model: LiquidClassifier.from_bytes(model.to_bytes()), lambda model: pickle.loads(pickle.dumps(model))],
)
def test_round_trip_after_every_batch_matches_uninterrupted_training(mechanism, round_trip):
    X, y = load_shuffled_digits()
    X = X.assign(kind=np.where(y > 4, "high", "low"))
    y = y.where(y.index < 900, 9 - y)
    uninterrupted = LiquidClassifier(mechanism, seed=0)
    restored = LiquidClassifier(mechanism, seed=0)
    for start in range(0, len(y), 50):
        for model in uninterrupted, restored:
            model.learn_many(X[start : start + 50], y[start : start + 50])
        restored = round_trip(restored)
    assert restored.to_bytes() == uninterrupted.to_bytes()
    assert restored.predict_proba_many(X).equals(uninterrupted.predict_proba_many(X))


def test_untrained_model_round_trips(tmp_path):
    LiquidClassifier(KBAT(k=2), classes=("a", 1), seed=3).save(tmp_path / "model")
    model = LiquidClassifier.load(tmp_path / "model")
    assert (model.mechanism, model.labels, model.seed) == (KBAT(k=2), ("a", 1), 3)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_extra_data_round_trips():
    assert snapshot.read_extra(SMALL_SNAPSHOT) == {"offset": 7}


@given(st.integers(0, len(SMALL_SNAPSHOT) - 1), st.integers(1, 255))
def test_truncation_and_byte_corruption_are_detected(index, xor_mask):
    truncated = SMALL_SNAPSHOT[:index]
    corrupted = truncated + bytes([SMALL_SNAPSHOT[index] ^ xor_mask]) + SMALL_SNAPSHOT[index + 1 :]
    for damaged in truncated, corrupted:
        with pytest.raises(SnapshotError, match="damaged"):
            LiquidClassifier.from_bytes(damaged)


def test_pickle_is_rejected():
    with pytest.raises(SnapshotError, match="not a liquid_stream snapshot"):
        LiquidClassifier.from_bytes(pickle.dumps(LiquidClassifier()))


def test_newer_format_version_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot.format, "FORMAT_VERSION", snapshot.format.FORMAT_VERSION + 1)
        data = LiquidClassifier().to_bytes()
    with pytest.raises(SnapshotError, match="upgrade"):
        LiquidClassifier.from_bytes(data)


def test_custom_metric_requires_the_mechanism_argument_on_load():
    mechanism = KBAT(metric=lambda y_true, y_pred: np.mean(y_true == y_pred))
    data = train_in_batches(LiquidClassifier(mechanism), *generate_blobs([0, 1], 64)).to_bytes()
    with pytest.raises(SnapshotError, match="mechanism="):
        LiquidClassifier.from_bytes(data)
    assert LiquidClassifier.from_bytes(data, mechanism=mechanism).rows_learned == 64


def test_failed_save_leaves_the_existing_file_unchanged(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(SMALL_SNAPSHOT)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        LiquidClassifier().save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SMALL_SNAPSHOT]
