import copy
import datetime as dt
import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import average_precision_score

from liquid_stream import InputError, LiquidClassifier, SnapshotError, WindowAggregates
from liquid_stream.aggregates.events import BatchSource
from liquid_stream.datasets import generate_card_payments
from liquid_stream.parsing.rows import Rows
from tests.streams import decompress_snapshot

DAY = 86_400
NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
PAYMENTS = generate_card_payments(day_count=30).drop(columns="payment_id")
EVENTS = PAYMENTS.drop(columns="is_fraud")
LABELS = PAYMENTS["is_fraud"]


def create_aggregates(**parameters):
    return WindowAggregates(["card_id", "merchant_id"], "created_at", **parameters)


def create_filled_aggregates():
    aggregates = create_aggregates()
    aggregates.learn_many(EVENTS[:2000], LABELS[:2000])
    return aggregates


def get_counts(aggregates, cards, time=0):
    rows = aggregates.get_features([{"card": card, "time": time} for card in cards])
    return [row.get("count by card, 30d") for row in rows]


def test_aggregates_reveal_fraud_that_the_raw_columns_do_not():
    def compute_pr_auc(aggregates):
        model = LiquidClassifier(seed=0)
        batches = []
        scores = []
        for start in range(0, len(EVENTS), 200):
            if len(batches) > 2:
                rows = batches[-3]
                model.learn_many(rows, LABELS[rows.index])
                if aggregates:
                    aggregates.add_labels(rows, LABELS[rows.index])
            events = EVENTS[start : start + 200]
            batches.append(aggregates.add_events(events) if aggregates else events)
            if start >= 6000:
                scores.extend(model.predict_proba_many(batches[-1])[True])
        return average_precision_score(LABELS[6000:], scores)

    assert compute_pr_auc(create_aggregates()) > max(0.7, compute_pr_auc(None) + 0.3)


@pytest.mark.parametrize("convert_frame", [pl.from_pandas, pa.Table.from_pandas, lambda X: X.to_dict("records")])
def test_result_has_the_type_of_the_input_and_the_same_features(convert_frame):
    events = EVENTS[2000:2100].reset_index(drop=True)
    expected = create_filled_aggregates().add_events(events)
    X = convert_frame(events)
    actual = create_filled_aggregates().add_events(X)
    assert type(actual) is type(X)
    frame = pd.DataFrame(actual) if isinstance(actual, list) else actual.to_pandas()
    pd.testing.assert_frame_equal(frame[expected.columns], expected, check_dtype=False, check_exact=True)


def test_pipeline_learns_the_rows_that_it_predicted():
    pipeline = create_aggregates() | LiquidClassifier(seed=0)
    aggregates = create_aggregates()
    model = LiquidClassifier(seed=0)
    for start in range(0, 600, 200):
        X = EVENTS[start : start + 200]
        features = aggregates.add_events(X)
        pd.testing.assert_frame_equal(pipeline.predict_proba_many(X), model.predict_proba_many(features))
        pipeline.learn_many(X, LABELS[X.index])
        model.learn_many(features, LABELS[X.index])
        aggregates.add_labels(X, LABELS[X.index])
    for x, y in zip(EVENTS[600:650].to_dict("records"), LABELS[600:650], strict=True):
        (features,) = aggregates.add_events([x])
        assert pipeline.predict_proba_one(x) == model.predict_proba_one(features)
        pipeline.learn_one(x, y)
        model.learn_one(features, y)
        aggregates.add_labels([x], [y])
    assert pipeline[0].to_bytes() == aggregates.to_bytes()
    assert pipeline.clone()[0].entity_count == 0


def test_reading_records_nothing():
    aggregates = create_filled_aggregates()
    snapshot = aggregates.to_bytes()
    X = EVENTS[2000:2300].assign(fee=1.5)
    preview = aggregates.transform_many(X)
    independent_rows = aggregates.get_features(X.to_dict("records"))
    assert independent_rows == [aggregates.transform_one(x) for x in X.to_dict("records")]
    assert aggregates.to_bytes() == snapshot
    pd.testing.assert_frame_equal(preview, aggregates.add_events(X), check_exact=True)


@pytest.mark.parametrize("max_entities", [100, 10_000])
def test_copies_continue_identically(tmp_path, max_entities):
    aggregates = create_aggregates(max_entities=max_entities)
    aggregates.learn_many(EVENTS[:2000], LABELS[:2000])
    aggregates.save(tmp_path / "aggregates.liquid")
    copies = [
        WindowAggregates.load(tmp_path / "aggregates.liquid"),
        pickle.loads(pickle.dumps(aggregates)),
        copy.deepcopy(aggregates),
        aggregates.clone(include_attributes=True),
    ]
    expected = aggregates.add_events(EVENTS[2000:3000])
    for duplicate in copies:
        pd.testing.assert_frame_equal(duplicate.add_events(EVENTS[2000:3000]), expected, check_exact=True)


def test_one_file_holds_a_model_and_its_aggregates():
    aggregates = create_aggregates()
    model = LiquidClassifier(seed=0)
    features = aggregates.add_events(EVENTS[:300])
    model.learn_many(features, LABELS[:300])
    data = aggregates.to_bytes(model)
    pd.testing.assert_frame_equal(
        LiquidClassifier.from_bytes(data).predict_proba_many(features), model.predict_proba_many(features)
    )
    assert WindowAggregates.from_bytes(data).to_bytes() == aggregates.to_bytes()
    with pytest.raises(SnapshotError, match="no window aggregates"):
        WindowAggregates.from_bytes(model.to_bytes())


def test_entity_values_are_not_stored():
    aggregates = WindowAggregates("card", "time")
    aggregates.add_events([{"card": "secret-card", "time": 0}, {"card": 4111111111111111, "time": 1}])
    for data in decompress_snapshot(aggregates.to_bytes()), pickle.dumps(aggregates):
        for value in b"secret", b"4111111111111111", np.int64(4111111111111111).tobytes():
            assert value not in data


def test_full_table_evicts_inactive_entities():
    aggregates = WindowAggregates("card", "time", max_entities=500)
    for step in range(200):
        cards = [*range(20), *(f"once-{step}-{index}" for index in range(50))]
        aggregates.add_events([{"card": card, "time": step} for card in cards])
    assert aggregates.entity_count == len(aggregates.table.keys) == 500
    assert get_counts(aggregates, range(20), 200) == pytest.approx([200] * 20, rel=1e-3)
    assert get_counts(aggregates, ["once-0-0", "once-199-49"], 200) == pytest.approx([0, 1], rel=1e-3)


def test_count_is_unbiased_beyond_the_precision_of_float32():
    aggregates = WindowAggregates("card", "time")
    aggregates.add_events([{"card": "busy", "time": 0}])
    aggregates.table.sums[0, 0] = 2**25
    aggregates.add_events(pd.DataFrame({"card": "busy", "time": np.zeros(20_000)}))
    assert get_counts(aggregates, ["busy"])[0] - 2**25 == pytest.approx(20_000, rel=0.05)


def test_entities_are_compared_as_text():
    aggregates = WindowAggregates("card", "time")
    for card in 17, 17.0, "17", np.int32(17), "ab", "AB", 2**60, None, "", math.nan:
        aggregates.learn_one({"card": card, "time": 0})
    assert get_counts(aggregates, [17, "ab", "017", None, ""]) == [4, 1, 0, None, None]
    assert aggregates.transform_one({"card": str(2**60)})["count by card, 30d"] == 1
    assert aggregates.transform_one({"card": 2**60 + 1})["count by card, 30d"] == 0


@pytest.mark.parametrize("convert_rows", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_large_integer_entities_are_exact(convert_rows):
    aggregates = WindowAggregates("card", "time")
    aggregates.add_events(convert_rows([{"card": 2**60 + offset, "time": 0} for offset in (0, 1, 1)]))
    assert get_counts(aggregates, [2**60, str(2**60 + 1), 2**60 + 2]) == [1, 2, 0]


@pytest.mark.parametrize(
    "time",
    [
        NOON,
        np.datetime64("2026-03-01T12:00"),
        "2026-03-01T13:00:00+01:00",
        "1 Mar 2026 12:00",
        str(int(NOON.timestamp())),
        *(int(NOON.timestamp()) * factor for factor in (1, 10**3, 10**6, 10**9)),
    ],
    ids=repr,
)
def test_time_formats_are_equivalent(time):
    aggregates = WindowAggregates("payer.card", "meta.time")
    aggregates.learn_one({"payer": {"card": 1}, "meta": {"time": "2026-03-01T11:00:00Z"}})
    row = {"payer": {"card": 1}, "meta": {"time": time}}
    name = "seconds since the last event by payer.card"
    assert aggregates.transform_one(row)[name] == 3600
    assert aggregates.add_events(pd.DataFrame([row]))[name].tolist() == [3600]


def test_missing_time_is_that_of_the_previous_event():
    rows = [{"card": 1, "time": 10}, {"card": 2, "time": 70}, {"card": 1}]
    assert WindowAggregates("card", "time").add_events(rows)[2]["seconds since the last event by card"] == 60


def test_entity_recovers_from_a_timestamp_in_the_future():
    aggregates = WindowAggregates("card", "time")
    aggregates.learn_one({"card": "a", "time": 10_000 * DAY}, True)
    aggregates.learn_many([{"card": "b", "time": DAY}] * 40, [False] * 40)
    aggregates.learn_many([{"card": "a", "time": 2 * DAY}] * 3, [True] * 3)
    row = aggregates.transform_one({"card": "a", "time": 3 * DAY})
    assert row["count by card, 1d"] == pytest.approx(4 / math.e)
    assert row["count(label=True) by card, 1d"] == pytest.approx(4)


def test_numbers_are_inferred_from_their_first_values():
    aggregates = WindowAggregates("card", "time")
    row = {"card": 1, "time": 0, "order_id": 5, "shopId": 6, "paid": 3, "price": "12.50", "note": "a", "day": NOON}
    aggregates.add_events([row | {"fee": None}, row | {"fee": -2, "note": 4}])
    assert aggregates.number_columns == ["paid", "price", "fee"]
    features = aggregates.transform_one(row | {"price": "25.00", "fee": -3, "paid": 0})
    ratios = [features[f"{name} / mean({name}) by card, 30d"] for name in aggregates.number_columns]
    assert ratios == pytest.approx([0, 2, 1.5], rel=1e-3)
    aggregates.add_events([row | {f"x{index}": 1 for index in range(20)}])
    assert aggregates.number_columns[3:] == ["x0", "x1", "x2", "x3", "x4"]
    assert WindowAggregates("card", "time", numbers=["order_id"]).number_columns == ["order_id"]


def test_adding_features_twice_replaces_them():
    aggregates = create_aggregates()
    features = aggregates.add_events(EVENTS[:50])
    assert aggregates.add_events(features).columns.tolist() == features.columns.tolist()
    assert aggregates.number_columns == ["amount"]


def test_only_the_first_classes_get_features():
    aggregates = WindowAggregates("card", "time", windows="1d")
    labels = [False, "Late", " late", *range(2, 30)]
    aggregates.learn_many([{"card": 1, "time": 0}] * len(labels), labels)
    row = aggregates.transform_one({"card": 1})
    assert sum(name.startswith("rate(") for name in row) == 8
    assert row["rate(label=Late) by card, 1d"] == 2 / (len(labels) + 1)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (EVENTS[:2].drop(columns="card_id"), [True, False], "X has no column 'card_id'; its columns are 'created_at'"),
        (EVENTS[:2].assign(created_at=["2026-01-01", "soon"]), [True, False], "'created_at' is 'soon'"),
        (EVENTS[:2].assign(card_id=["c1", ["c2"]]), [True, False], "'card_id' must hold strings or numbers"),
        (EVENTS[:2], [True], "X has 2 rows but y has 1 labels"),
        (EVENTS[:2], ["new", None], "the label in row 1 is missing"),
        (np.zeros((2, 3)), [True, False], "named columns"),
    ],
)
def test_invalid_batch_changes_nothing(X, y, message):
    aggregates = create_filled_aggregates()
    snapshot = aggregates.to_bytes()
    for method in aggregates.learn_many, aggregates.add_labels:
        with pytest.raises(InputError, match=message):
            method(X, y)
    assert aggregates.to_bytes() == snapshot


def test_first_event_needs_a_time():
    aggregates = WindowAggregates("card", "tiem")
    rows = [{"card": 1, "time": 5}]
    for method in aggregates.add_events, lambda X: aggregates.check_events(BatchSource(Rows.from_input(X))):
        with pytest.raises(InputError, match=r"no value at time_field \(tiem\)"):
            method(rows)


def test_empty_batch_has_the_feature_columns():
    aggregates = create_filled_aggregates()
    aggregates.add_labels(EVENTS[:0], [])
    for method in aggregates.add_events, aggregates.transform_many, aggregates.get_features:
        assert method(EVENTS[:0]).columns.tolist() == [*EVENTS.columns, *aggregates.feature_names]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"entities": []}, "entities must list"),
        ({"entities": [("card", 3)]}, "entities must hold column names"),
        ({"windows": ["1h", "soon"]}, "windows: expected a positive duration"),
        ({"windows": [0]}, "windows: expected a positive duration"),
        ({"windows": range(1, 10)}, "1 to 8 durations"),
        ({"max_entities": 0}, "max_entities"),
        ({"time_field": 3}, "time_field"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        WindowAggregates(**{"entities": ["card"], "time_field": "time"} | parameters)


def test_windows_are_normalized():
    aggregates = WindowAggregates("card", "time", windows=["1w", dt.timedelta(minutes=90), 0.5, "7 days"])
    assert aggregates.windows == ["0.5s", "90m", "7d"]


def test_classifier_rejects_a_snapshot_of_aggregates_alone(tmp_path):
    WindowAggregates(["card_id"], time_field="time").save(tmp_path / "aggregates")
    with pytest.raises(SnapshotError, match="contains no LiquidClassifier"):
        LiquidClassifier.load(tmp_path / "aggregates")
