import copy
import enum
import itertools
import pickle
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from river import checks

from liquid_stream import InputError, KeyedClassifier, LimitError, LiquidClassifier, Rows, Territories
from liquid_stream.keyed import normalize_key
from tests.keyed.streams import create_keyed, create_template, export_keys, generate_tenants
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

TENANTS = {"a": "xyz", "b": "yzx", "c": "pqr"}
parametrize_sharing = pytest.mark.parametrize("shared", [False, True], ids=["isolated", "shared"])


def test_passes_river_estimator_checks_on_short_streams():
    model = create_keyed(default_key="default")
    checks_by_name = {check.__name__: check for check in checks.yield_checks(model)}  # the multiclass stream is last
    for name in checks_by_name.keys() - model._unit_test_skips():
        check = checks_by_name[name]
        keywords = getattr(check, "keywords", {})
        check(model.clone(), **{name: list(itertools.islice(dataset, 34)) for name, dataset in keywords.items()})


def test_isolated_keys_are_bit_identical_to_separate_models():
    X, y = generate_tenants(TENANTS, 300)
    model = create_keyed()
    separate_models = {tenant: create_template() for tenant in TENANTS}
    for start in range(0, 300, 60):
        X_batch = X[start : start + 60]
        y_batch = y[start : start + 60]
        for tenant, row_indices, verdict in model.predict_learn_by_key(X_batch, y_batch).verdicts:
            assert row_indices.tolist() == np.flatnonzero(X_batch["tenant"] == tenant).tolist()
            features = X_batch.iloc[row_indices].drop(columns="tenant")
            expected = separate_models[tenant].predict_learn_many(features, y_batch[row_indices])
            assert verdict.labels == expected.labels
            assert np.array_equal(verdict.probabilities, expected.probabilities)
    for tenant, separate_model in separate_models.items():
        assert LiquidClassifier.from_bytes(model.export_key(tenant)).to_bytes() == separate_model.to_bytes()
    assert compute_accuracy(model, *generate_tenants(TENANTS, 100, seed=1)) > 0.95


@pytest.mark.parametrize("convert", [list, pd.DataFrame, Rows.from_input], ids=["dicts", "pandas", "rows"])
def test_state_of_a_key_does_not_depend_on_the_columns_or_values_of_other_keys(convert):
    rng = np.random.default_rng(0)
    generators = {
        "common": rng.normal,
        "rare": rng.normal,
        "mixed": lambda: "high" if rng.random() < 0.3 else rng.normal(),
        "colour": lambda: str(rng.choice(["red", "green"])),
    }
    tenants = rng.choice(["a", "b", "c"], 120).tolist()
    presence = {tenant: rng.permutation([0, 0.15, 0.5, 1]) for tenant in "abc"}
    rows = [
        {"tenant": tenant, f"only_{tenant}": rng.normal()}
        | {name: generators[name]() for name in itertools.compress(generators, rng.random(4) < presence[tenant])}
        for tenant in tenants
    ]
    labels = [f"{tenant}{rng.integers(2)}" for tenant in tenants]
    mixed_model = create_keyed()
    single_model = create_keyed()
    mixed_model.learn_many(convert(rows), labels)
    mask = [tenant == "a" for tenant in tenants]
    single_model.learn_many(convert([*itertools.compress(rows, mask)]), [*itertools.compress(labels, mask)])
    assert mixed_model.export_key("a") == single_model.export_key("a")
    assert not {"tenant", "only_b"} & mixed_model.inspect_key("a").kinds.keys()


def test_a_row_has_probability_only_for_the_classes_of_its_key():
    X, y = generate_tenants(TENANTS, 90)
    model = train_in_batches(create_keyed(), X, y)
    X = X[:20].set_axis(range(100, 120))
    X.loc[100, "tenant"] = "unknown"
    probabilities = model.predict_proba_many(X)
    assert probabilities.index.equals(X.index)
    for index, row in X.to_dict("index").items():
        expected = model.predict_proba_one(row)
        assert expected.keys() == set(TENANTS.get(row["tenant"], ""))
        assert probabilities.loc[index].to_dict() == pytest.approx(dict.fromkeys("pqrxyz", 0) | expected)
    assert model.predict_many(X).isna().tolist() == [True] + [False] * 19
    assert not model.has_key("unknown")


@pytest.mark.parametrize("max_memory_bytes", [0, 2**30])
def test_single_row_predictions_equal_those_of_a_batch(max_memory_bytes):
    X, y = generate_tenants(TENANTS, 90)
    model = KeyedClassifier(create_template(abstain=0.9), "tenant", default_key="b", max_memory_bytes=max_memory_bytes)
    model.learn_many(X, y)
    rows = X[:4].assign(tenant=["a", "c", None, "unknown"]).to_dict("records")
    for predictor, row in itertools.product([model, model.frozen()], [*rows, {"tenant": "a"}]):
        verdict = predictor.explain_many([row])
        assert predictor.predict_one(row) == verdict.predictions[0]
        assert predictor.predict_proba_one(row) == dict(zip(verdict.labels, verdict.probabilities[0], strict=True))
    assert model.resident_bytes <= max_memory_bytes
    with pytest.raises(InputError, match="in the rows of the key 'a'"):
        model.predict_one({"tenant": "a", "d": {"e": 1}, "d.e": 2})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch])
def test_large_integer_keys_stay_distinct_in_every_frame(convert):
    model = create_keyed()
    columns = {"tenant": [2**60, 2**60 + 1], "amount": [1.0, 1.0]}
    model.learn_many(convert(columns), ["first", "second"])
    assert list(model.statistics) == [str(2**60), str(2**60 + 1)]
    assert model.explain_many(convert(columns)).predictions == ["first", "second"]


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist])
def test_key_field_may_be_nested(convert):
    model = KeyedClassifier(create_template(), "account.id")
    model.learn_many(convert([{"account": {"id": 7, "age": 3}}, {"account": {"id": 8, "age": 4}}]), ["x", "y"])
    assert model.predict_one({"account.id": "8", "account.age": 3}) == "y"
    assert model.inspect_key(7).features == ("account.age",)


def test_keys_are_exact_text_and_numbers_equal_their_literals():
    assert {normalize_key(value) for value in (7, 7.0, "7", np.int8(7), np.float32(7), Decimal("7.0"))} == {"7"}
    distinct_texts = ["Acme", "acme", "acme ", "007", "7.0", "n/a", "../a", "\ud800"]
    assert [normalize_key(text) for text in distinct_texts] == distinct_texts
    assert normalize_key(uuid.UUID(int=1)) == str(uuid.UUID(int=1))
    assert {normalize_key(value, "default") for value in (None, "", np.nan, pd.NA)} == {"default"}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (None, "missing"),
        (["a"], "is a list"),
        ("k" * 1001, "longer than"),
        (2.0**53, "float"),
        (np.inf, "float|missing"),
    ],
    ids=["none", "list", "long", "rounded", "infinite"],
)
def test_invalid_key_is_refused(key, message):
    model = create_keyed()
    with pytest.raises(InputError, match=f"in row 1: .*({message}).*key_field is 'tenant'"):
        model.learn_many([{"tenant": "a", "amount": 1}, {"tenant": key, "amount": 1}], ["x", "y"])
    assert model.key_count == 0


def test_frame_without_the_key_column_is_refused():
    with pytest.raises(InputError, match="no column 'tenant'"):
        create_keyed().predict_many(pd.DataFrame({"Tenant": ["a"], "amount": [1]}))


@parametrize_sharing
@pytest.mark.parametrize("label", [None, enum.Enum("Colour", "RED").RED], ids=["missing", "unsavable"])
def test_refused_batch_changes_nothing(shared, label):
    X, y = generate_tenants(TENANTS, 60)
    model = train_in_batches(create_keyed(shared=shared), X, y)
    expected_state = export_keys(model), model.explain_many(X).probabilities.tolist()
    with pytest.raises(InputError, match="in the rows of the key 'b'"):
        model.learn_many(X[:3].assign(tenant=["new", "a", "b"]), ["x", "x", label])
    assert (export_keys(model), model.explain_many(X).probabilities.tolist()) == expected_state


@parametrize_sharing
def test_bad_rows_do_not_stop_other_keys(shared):
    rows = [{"tenant": "a", "v": 1}, {"tenant": "b", "v": 1}, {"v": 1}, 5, {"tenant": "c", "d": {"e": 1}, "d.e": 2}]
    rows += [{"tenant": "b", "v": 2}, {"tenant": "d", "v": 2}]
    model = create_keyed(shared=shared)
    expected_model = create_keyed(shared=shared)
    result = model.predict_learn_by_key(rows, ["x", "x", "x", "x", "x", None, "y"])
    failures = [(key, row_indices.tolist()) for key, row_indices, _ in result.failures]
    assert failures == [("b", [1, 5]), (None, [2]), (None, [3]), ("c", [4])]
    expected_model.learn_many([rows[0], rows[6]], ["x", "y"])
    assert export_keys(model) == export_keys(expected_model)
    assert model.explain_by_key(rows).predictions[::6] == ["x", "y"]


@pytest.mark.parametrize("row_count", [10, 300], ids=["young", "growing"])
def test_known_key_with_a_bad_label_is_unchanged(row_count):
    X, y = generate_tenants({"a": "xyz"}, row_count)
    model = KeyedClassifier(LiquidClassifier(Territories(["means", "linear"]), seed=0), "tenant")
    model.learn_many(X[:10], y[:10])
    expected_states = export_keys(model)
    for label in None, ["x"], enum.Enum("Colour", "RED").RED:
        labels = [*y[1:], label]
        (failure,) = model.predict_learn_by_key(X.assign(new_column=1.5), labels).failures
        with pytest.raises(InputError, match=re.escape(str(failure.error))):
            model.learn_many(X, labels)
        assert export_keys(model) == expected_states


def test_new_keys_past_the_limit_are_refused():
    model = create_keyed(max_keys=2)
    rows = [{"tenant": tenant, "amount": 1} for tenant in "abc"]
    with pytest.raises(LimitError, match=r"key 'c'.*max_keys=2"):
        model.learn_many(rows, list("xyz"))
    assert model.key_count == 0
    assert [failure.key for failure in model.predict_learn_by_key(rows, list("xyz")).failures] == ["c"]
    with pytest.raises(LimitError):
        model.import_key("c", model.export_key("a"))
    model.mutate({"max_keys": 3})
    model.learn_many(rows, list("xyz"))
    assert model.predict_many(rows).tolist() == list("xyz")


@parametrize_sharing
def test_empty_batches_and_rows_of_weight_zero_are_not_learned(shared):
    X, y = generate_tenants(TENANTS, 90)
    model = create_keyed(shared=shared)
    model.learn_many(X[:0], y[:0])
    assert model.predict_proba_many(X[:0]).shape == (0, 0)
    assert model.predict_many([]).tolist() == []
    weights = np.where(X["tenant"] == "c", 0, np.arange(90) % 2)
    for _ in range(2):
        model.learn_many(X, np.where(weights, y, None), weights)
    assert list(model.statistics) == ["a", "b"]
    assert sum(statistics.rows_learned for statistics in model.statistics.values()) == 2 * weights.sum()


@parametrize_sharing
def test_thread_count_does_not_change_the_state(shared):
    X, y = generate_tenants(TENANTS, 400)
    models = [train_in_batches(create_keyed(shared=shared, thread_count=count), X, y, 200) for count in (1, 3)]
    assert export_keys(models[0]) == export_keys(models[1])


def test_concurrent_callers_get_the_result_of_sequential_calls():
    streams = [generate_tenants({tenant: labels}, 96) for tenant, labels in TENANTS.items()]
    model = create_keyed(max_memory_bytes=200_000)
    expected_model = create_keyed()
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda stream: train_in_batches(model, *stream), streams))
    for stream in streams:
        train_in_batches(expected_model, *stream)
    assert export_keys(model) == export_keys(expected_model)


@parametrize_sharing
def test_copies_are_independent_and_continue_identically(shared):
    X, y = generate_tenants(TENANTS, 64)
    model = create_keyed(shared=shared, max_memory_bytes=200_000)
    model.learn_many(X[:32], y[:32])
    models = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for duplicate in models:
        duplicate.learn_many(X[32:], y[32:])
    assert export_keys(models[0]) == export_keys(models[1]) == export_keys(models[2])


def test_large_learners_start_late_and_keep_what_the_key_has_learned():
    X, y = generate_tenants({"a": "xyz"}, 2100)
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant")
    train_in_batches(model, X[:250], y[:250])
    assert len(model.export_key("a")) < 150_000
    assert "forest" not in model.inspect_key("a").learner_weights
    model.learn_many(X[250:256], y[250:256])
    assert "forest" in model.inspect_key("a").learner_weights
    assert compute_accuracy(model, X[2000:], y[2000:]) > 0.95
    model.learn_many(X[256:], y[256:])
    assert model.inspect_key("a").learner_weights.keys() == LiquidClassifier().learner_weights.keys()
    assert model.get_statistics("a").rows_learned == 2100


def test_a_large_first_batch_gives_the_predictions_of_a_plain_model():
    X, y = generate_blobs([0, 1], 300)
    template = LiquidClassifier(Territories(["linear", "means"]), seed=0)
    model = KeyedClassifier(template, "tenant")
    model.learn_many(X.assign(tenant="a"), y)
    template.learn_many(X, y)
    assert model.predict_proba_many(X.assign(tenant="a")).equals(template.predict_proba_many(X))


@parametrize_sharing
def test_new_keys_start_from_a_trained_model(shared):
    X, y = generate_blobs([0, 1, 2], 200)
    template = train_in_batches(create_template(), X, y)
    model = KeyedClassifier(template, "tenant", shared=shared)
    assert compute_accuracy(model, X.assign(tenant="new"), y) > 0.95
    model.learn_many(X[:10].assign(tenant="new"), y[:10])
    assert model.get_statistics("new").rows_learned == (10 if shared else 210)
    assert template.rows_learned == 200


def test_statistics_follow_the_recent_predictions_and_drifts():
    X, y = generate_tenants({"a": "xyz"}, 600)
    model = create_keyed()
    model.learn_many(X[:20], y[:20])
    assert model.get_statistics("a").accuracy is None
    verdict = model.predict_learn_many(X[20:22], [y[20], "y" if y[21] == "x" else "x"])
    assert verdict.predictions == y[20:22].tolist()
    assert model.get_statistics("a").accuracy == pytest.approx(0.5, abs=0.01)
    train_in_batches(model, X[22:], y[22:])
    before_drift = model.get_statistics("a")
    assert before_drift.accuracy > 0.98
    assert before_drift.drift_count == 0
    train_in_batches(model, *generate_tenants({"a": "yzx"}, 128, seed=1))
    after_drift = model.get_statistics("a")
    assert after_drift.log_loss > 3 * before_drift.log_loss
    assert after_drift.drift_count == 1
    assert 570 <= after_drift.last_drift_row <= 728
