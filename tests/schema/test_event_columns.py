"""Columns typical of real events: ids, clocks, text, lists, sample weights and level shifts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import preprocessing
from scipy import sparse

from liquid_stream import KBAT, InputError, Limits, LiquidClassifier
from liquid_stream.classics import ICaRL, LwF
from liquid_stream.datasets import load_stream
from liquid_stream.schema import target_encoder
from liquid_stream.schema.columns import MAX_NEW_SINGLETON_COLUMNS
from tests.streams import compute_accuracy, generate_blobs, load_shuffled_digits, train_in_batches


def generate_merchant_rows(row_count, seed, first_unique_id=0, class_count=2):
    """Return `X`, `y` and a mask of the rows with a recurring id.

    Half of the ids are unique and have random labels. The others are 1,500 merchant ids, which determine the label.
    """
    rng = np.random.default_rng(seed)
    merchant_ids = rng.integers(1500, size=row_count)
    is_recurring = rng.random(row_count) < 0.5
    ids = [f"m{merchant_ids[i]}" if is_recurring[i] else f"once{first_unique_id + i}" for i in range(row_count)]
    y = np.where(is_recurring, merchant_ids % class_count, rng.integers(class_count, size=row_count))
    return pd.DataFrame({"id": ids, "amount": rng.normal(size=row_count)}), y, is_recurring


@pytest.mark.parametrize(("batch_size", "class_count"), [(128, 2), (10**6, 2), (128, 12)])
def test_recurring_ids_are_learned_among_unique_ids(batch_size, class_count):
    X, y, _ = generate_merchant_rows(40_000, 0, class_count=class_count)
    model = train_in_batches(LiquidClassifier(seed=0), X, y, batch_size)
    X, y, is_recurring = generate_merchant_rows(2000, 1, 10**6, class_count)
    assert compute_accuracy(model, X[is_recurring], y[is_recurring]) > 0.93


def test_memory_is_bounded_and_recurring_ids_are_not_evicted(monkeypatch):
    monkeypatch.setattr(target_encoder, "MAX_SLOTS", 2**13)
    model = LiquidClassifier(seed=0)
    sizes = []
    for chunk in range(8):
        X, y, is_recurring = generate_merchant_rows(20_000, chunk, 20_000 * chunk)
        train_in_batches(model, X, y, 500)
        sizes.append(len(pickle.dumps(model._schema)))
    assert sizes[-1] < 1.001 * sizes[1]
    assert compute_accuracy(model, X[is_recurring], y[is_recurring]) > 0.95


def test_row_with_ids_as_keys_leaves_capacity_for_later_columns():
    model = LiquidClassifier(seed=0, hidden=(4,), limits=Limits(features=20_000))
    model.learn_one({f"user{i}": 1 for i in range(20_000)}, 0)
    X, y = generate_blobs([0, 1], 1000)
    assert len(train_in_batches(model, X, y).features) == MAX_NEW_SINGLETON_COLUMNS + 6
    assert compute_accuracy(model, X, y) > 0.95


def test_columns_beyond_the_feature_limit_are_learned_by_hashing():
    model = train_in_batches(LiquidClassifier(seed=0, limits=Limits(features=6)), *generate_blobs([0, 1], 100))
    rows = [{"late": 3}, {"late": 500}] * 200
    y = [0, 1] * 200
    assert compute_accuracy(train_in_batches(model, rows, y), rows, y) == 1


CLOCKS = {
    "counter": lambda n: n + 1,
    "countdown": lambda n: 5000 - n,
    "timestamp": lambda n: pd.Timestamp("2024-03-01") + pd.to_timedelta(n * 600, "s"),
    "out of order": lambda n: 1.7e12 + 1000 * (n + np.random.default_rng(0).normal(0, 8, len(n))),
    "days": lambda n: (pd.Timestamp("2024-03-01") + pd.to_timedelta(n // 300, "D")).strftime("%Y-%m-%d"),
    "steps": lambda n: n // 40,
    "one outlier": lambda n: np.where(n == 100, 1e15, n),
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("batch_size", [1, 32])
def test_clock_column_is_detected_and_does_not_reduce_accuracy(clock, batch_size):
    scenario = load_stream("split-digits", seed=0)
    X, y = (pd.concat(parts, ignore_index=True) for parts in zip(*scenario.batches(), strict=True))
    test = scenario.mixed_test()
    times = np.asarray(CLOCKS[clock](np.arange(2000)))
    baseline = train_in_batches(LiquidClassifier(seed=0), X, y, batch_size)
    model = train_in_batches(LiquidClassifier(seed=0), X.assign(time=times[: len(y)]), y, batch_size)
    assert [name for name, kind in model.kinds.items() if kind == "clock"] == ["time"]
    accuracy = compute_accuracy(model, test.X.assign(time=times[-len(test) :]), test.y)
    assert accuracy > compute_accuracy(baseline, test.X, test.y) - 0.01


def test_birth_dates_cycles_and_drifting_features_are_not_clocks():
    rng = np.random.default_rng(0)
    n = np.arange(3000)
    birth_dates = pd.Timestamp("1960-01-01") + pd.to_timedelta(rng.integers(15_000, size=3000), "D")
    X = pd.DataFrame({"born": birth_dates, "period": n % 48, "drifting": n / 100 + rng.normal(size=3000)})
    model = train_in_batches(LiquidClassifier(seed=0), X, birth_dates.year > 1980)
    assert model.kinds == {"born": "date", "drifting": "number", "period": "number"}
    assert compute_accuracy(model, X[-200:], birth_dates.year[-200:] > 1980) > 0.95


@pytest.mark.parametrize(
    "compute_label", [lambda t: t.hour < 6, lambda t: t.day_of_week >= 5], ids=["night", "weekend"]
)
def test_hour_and_weekday_of_a_timestamp_are_learned(compute_label):
    timestamps = pd.date_range("2024-01-01", periods=9000, freq="97min")
    X = pd.DataFrame({"at": timestamps})
    y = np.asarray(compute_label(timestamps))
    model = train_in_batches(LiquidClassifier(seed=0), X[:8000], y[:8000])
    assert model.kinds == {"at": "clock"}
    assert compute_accuracy(model, X[8000:], y[8000:]) > 0.93


@pytest.mark.parametrize("batch_size", [1, 128])
@pytest.mark.parametrize("transform", [lambda x: x, np.exp], ids=["normal", "lognormal"])
def test_level_shift_is_learned_and_the_old_level_is_retained(batch_size, transform):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=8000)
    X = pd.DataFrame({"x": transform(4.5 * y + rng.normal(size=8000))})
    X_shifted = X + 101_325
    model = train_in_batches(LiquidClassifier(seed=0), X[:5000], y[:5000], batch_size)
    train_in_batches(model, X_shifted[5000:7000], y[5000:7000], batch_size)
    assert compute_accuracy(model, X_shifted[7000:], y[7000:]) > 0.96
    assert compute_accuracy(model, X[7000:], y[7000:]) > 0.96


def test_successive_classes_at_different_levels_remain_separable():
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    frames = [pd.DataFrame({"x": rng.normal(1000 * level, 1, 500)}) for level in (0, 3, 1, 2)]
    for label, X in enumerate(frames):
        train_in_batches(model, X, [label] * 500)
    assert min(compute_accuracy(model, X, [label] * 500) for label, X in enumerate(frames)) == 1


@given(
    st.lists(st.tuples(st.sampled_from([3, 60, 130]), st.sampled_from([3, 32, 300]), st.integers(-9, 9)), max_size=8)
)
def test_probabilities_stay_finite_when_feature_count_and_scale_change(steps):
    rng = np.random.default_rng(1)
    model = LiquidClassifier(seed=0, hidden=(8,))
    for width, row_count, exponent in [
        (3, 300, -3),
        (60, 32, 6),
        (130, 3, 6),
        (60, 300, 3),
        *steps,
        *[(3, 128, -3)] * 4,
    ]:
        y = rng.integers(3, size=row_count)
        X = (rng.normal(size=(row_count, width)) + y[:, None]) * 10.0**exponent
        model.learn_many(X, y)
        assert np.isfinite(model.explain_many(X).probabilities).all()


def generate_tickets(row_count, seed):
    """Return lists of one keyword that determines the label and five random words, and the labels."""
    rng = np.random.default_rng(seed)
    keywords = {"billing": ["invoice", "charged", "refund"], "login": ["password", "locked", "account"]}
    y = rng.choice(list(keywords), row_count)
    filler_ids = rng.integers(400, size=(row_count, 5))
    word_lists = [
        [rng.choice(keywords[label]), *(f"word{i}" for i in word_ids)]
        for label, word_ids in zip(y, filler_ids, strict=True)
    ]
    return word_lists, y


@pytest.mark.parametrize("format_words", [" ".join, list], ids=["text", "tags"])
def test_text_and_tags_are_learned_from_their_words(format_words):
    word_lists, y = generate_tickets(1700, 0)
    X = [{"body": format_words(words)} for words in word_lists]
    model = train_in_batches(LiquidClassifier(seed=0), X[:1500], y[:1500])
    assert compute_accuracy(model, X[1500:], y[1500:]) > 0.97
    assert model.predict_one({"body": "My PASSWORD does not work"}) == "login"


def test_serialized_model_contains_no_feature_text():
    rows = [{"to": "ada@example.org", "note": "her secret is safe", "tags": ["platinum"], "load": "3 parsecs"}] * 20
    model = train_in_batches(LiquidClassifier(seed=0), rows, [0, 1] * 10, 3)
    for serialized in model.to_bytes(), pickle.dumps(model):
        assert not [text for text in (b"example", b"secret", b"platinum", b"parsecs") if text in serialized]


def test_vectors_nested_objects_and_matrices_match_named_columns():
    X, y = load_shuffled_digits()
    values = X[:400].to_numpy()
    representations = {
        "named": X[:400],
        "array": values,
        "nested": [{"image": row} for row in X[:400].to_dict("records")],
        "lists": [{"image": row} for row in values.tolist()],
        "arrays": pd.DataFrame({"image": list(values)}),
    }
    probabilities = [
        train_in_batches(LiquidClassifier(seed=0), rows, y[:400]).explain_many(rows).probabilities
        for rows in representations.values()
    ]
    assert all(np.array_equal(actual, probabilities[0]) for actual in probabilities)
    X_sparse = sparse.csr_array(X.to_numpy())
    model = train_in_batches(LiquidClassifier(seed=0), X_sparse[:1400], y[:1400])
    assert compute_accuracy(model, X_sparse[1400:], y[1400:]) > 0.95


def test_loaded_model_learns_a_missing_value_identically():
    X, y = generate_blobs([0, 1], 300)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    loaded = LiquidClassifier.from_bytes(model.to_bytes())
    for classifier in model, loaded:
        classifier.learn_one(X.iloc[0].to_dict() | {"x2": np.nan}, 0)
    assert model.to_bytes() == loaded.to_bytes()


@pytest.mark.parametrize("make_model", [LiquidClassifier, lambda seed: LiquidClassifier(KBAT(), seed=seed), LwF, ICaRL])
def test_sample_weights_shift_probabilities_towards_the_heavier_class(make_model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=3000)})
    y = rng.integers(2, size=3000)
    downweighted = make_model(seed=0)
    upweighted = make_model(seed=0)
    downweighted.learn_many(X, y, w=np.where(y, 1, 4))
    upweighted.learn_many(X, y, w=np.where(y, 4, 1))
    mean_probabilities = [model.predict_proba_many(X)[1].mean() for model in (downweighted, upweighted)]
    if make_model is LiquidClassifier:
        assert mean_probabilities == pytest.approx([0.2, 0.8], abs=0.05)
    if make_model is ICaRL:
        assert mean_probabilities[0] != mean_probabilities[1]
    else:
        assert mean_probabilities[0] < 0.4 < 0.6 < mean_probabilities[1]


def test_river_pipeline_forwards_sample_weight():
    pipeline = preprocessing.StandardScaler() | LiquidClassifier(seed=0)
    for i in range(600):
        pipeline.learn_one({"x": i // 2 % 5}, i % 2, w=1 + 8 * (i % 2))
    assert pipeline.predict_proba_one({"x": 2})[1] == pytest.approx(0.9, abs=0.07)


def test_zero_weight_rows_and_weight_scale_have_no_effect():
    rows = [{"x": i % 3, "kind": "ab"[i % 2], "list": [i, 1]} for i in range(40)]
    y = [0, 1] * 20
    unweighted = LiquidClassifier(seed=0)
    weighted = LiquidClassifier(seed=0)
    unweighted.learn_many(rows, y)
    verdict = weighted.predict_learn_many([{"kind": "c"}, *rows], [7, *y], w=[0] + [1024] * 40)
    assert len(verdict.predictions) == 41
    assert weighted.predict_proba_many(rows).equals(unweighted.predict_proba_many(rows))


@pytest.mark.parametrize(
    ("w", "message"), [(-1, "row 0 is -1"), ([1, np.nan], "row 1"), ([1], "2 rows"), ("a", "number")]
)
def test_invalid_weight_raises_input_error(w, message):
    with pytest.raises(InputError, match=message):
        LiquidClassifier().learn_many([{"x": 1}] * 2, [0, 1], w=w)


@pytest.mark.parametrize("scale", [True, False])
def test_rows_with_missing_columns_or_unseen_values_are_novel(scale):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice(list("abc"), 500) for name in ("colour", "size")})
    X["request"] = [f"r{i}" for i in range(500)]
    y = X.colour == "a"
    model = train_in_batches(LiquidClassifier(scale=scale, seed=0), X[:400], y[:400])
    assert model.explain_many(X[400:]).novelty.mean() < 0.2
    assert model.explain_many([{}, {"color": "a", "sise": "b"}, {"colour": "x", "size": "y"}]).novelty.min() > 0.9
    numeric_model = train_in_batches(LiquidClassifier(scale=scale, seed=0), *generate_blobs([0, 1], 200))
    assert numeric_model.explain_many([{}]).novelty[0] == 1


def test_text_of_unseen_words_is_novel():
    word_lists, y = generate_tickets(1700, 0)
    X = [{"body": " ".join(words)} for words in word_lists]
    model = train_in_batches(LiquidClassifier(seed=0), X[:1500], y[:1500])
    assert model.explain_many(X[1500:]).novelty.mean() < 0.25
    assert model.explain_many([{"body": "wo bleibt meine Bestellung"}]).novelty[0] > 0.9


@pytest.mark.parametrize("sorted_by_class", [True, False])
def test_novelty_separates_unseen_classes(sorted_by_class):
    X, y = load_shuffled_digits()
    y_train = y[:1400][y < 8]
    if sorted_by_class:
        y_train = y_train.sort_values()
    model = train_in_batches(LiquidClassifier(seed=0), X.loc[y_train.index], y_train)
    novelty = model.explain_many(X[1400:]).novelty
    assert novelty[y[1400:] < 8].mean() < 0.25 < 0.5 < novelty[y[1400:] >= 8].mean()
