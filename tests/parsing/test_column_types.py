"""Column type inference, and the handling of values that do not match a column's type."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

from liquid_stream import InputError, LiquidClassifier
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

RNG = np.random.default_rng(0)
INTEGERS = RNG.permutation(200).tolist()
START_DATE = dt.datetime(2024, 1, 1)
DATES = [START_DATE + dt.timedelta(i) for i in INTEGERS]


def train_on_values(values, batch_size=1, **settings):
    """Train a model on one column `x` of `values`. The label is the parity of the row index."""
    rows = [{"x": value} for value in values]
    return train_in_batches(LiquidClassifier(seed=0, **settings), rows, [i % 2 for i in range(len(rows))], batch_size)


@pytest.mark.parametrize(
    ("make_value", "expected_kind"),
    [
        (lambda i: i / 4, "number"),
        (lambda i: i % 2 == 0, "number"),
        (lambda i: f"{i / 4}", "number"),
        (lambda i: f"${i + 1},000.50", "number"),
        (lambda i: f"{i} kg", "number"),
        (lambda i: f"{i}", "category"),
        (lambda i: f"user-{i}", "category"),
        (lambda i: ["1 year", "2 years", "10+ years", "< 1"][i % 4], "category"),
        (lambda i: f"where is my order {i}", "text"),
        (lambda i: "我的订单在哪里请帮我查一下"[: 8 + i % 5], "text"),
        (lambda i: ["red", f"size {i}"], "text"),
        (lambda i: [{}] * (i % 3 + 1), "object"),
        (lambda i: list(range(i % 7 + 1)), "text"),
        (lambda i: [i, 0.5], "vector"),
        (lambda i: np.full((2, 2), i), "vector"),
        (lambda i: START_DATE + dt.timedelta(i), "date"),
        (lambda i: f"{START_DATE + dt.timedelta(i):%d.%m.%Y}", "date"),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("first_value", [None, "n/a", "oops", 7, [1, 2, 3], "no idea what this is"])
def test_kind_is_inferred_from_the_majority_regardless_of_the_first_value(
    make_value, expected_kind, batch_size, first_value
):
    model = LiquidClassifier(seed=0, hidden=(4,))
    model.learn_one({"x": first_value}, 0)
    train_in_batches(model, [{"x": make_value(i)} for i in INTEGERS[:64]], [i % 2 for i in INTEGERS[:64]], batch_size)
    assert model.kinds == {"x": expected_kind}


@pytest.mark.parametrize("numbers_first", [True, False])
def test_quoted_and_unquoted_postcodes_are_the_same_category(numbers_first):
    strings = ["10115", "80331"] * 20
    model = train_on_values([10115, 80331, *strings] if numbers_first else [*strings, 10115, 80331, *strings])
    assert model.kinds == {"x": "category"}
    assert model.predict_proba_one({"x": 10115}) == model.predict_proba_one({"x": "10115"})
    assert model.predict_many([{"x": "10115"}, {"x": 80331.0}]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("training_values", "literal", "parsed_value"),
    [
        (INTEGERS, " 12 ", 12),
        (INTEGERS, "1.234,5", 1234.5),
        (INTEGERS, "N/A", None),
        (INTEGERS, "-", None),
        (INTEGERS, "#DIV/0!", None),
        (["late", "früh"] * 50, " Late ", "late"),
        (["late", "früh"] * 50, "fru\u0308h", "früh"),
        (["late", "früh"] * 50, "null", None),
        (DATES, "14.03.2024", dt.date(2024, 3, 14)),
        (DATES, "Mar 14, 2024 2:30 PM", dt.datetime(2024, 3, 14, 14, 30)),
        (DATES, 1710374400000, dt.date(2024, 3, 14)),
        ([f"{date:%m/%d/%Y}" for date in DATES], "02/03/2024", dt.date(2024, 2, 3)),
    ],
)
def test_unambiguous_literals_and_missing_markers_are_parsed(training_values, literal, parsed_value):
    model = train_on_values(training_values, 50)
    actual = model.explain_many([{"x": literal}])
    expected = model.explain_many([{"x": parsed_value}])
    assert actual.probabilities.tolist() == expected.probabilities.tolist()
    assert actual.missing == ({"x": 1} if parsed_value is None else {})


INVALID_VALUES = [
    (INTEGERS, "about 5", "is 'about 5', but the column holds numbers"),
    (INTEGERS, "5 apples", "but the column holds numbers"),
    (INTEGERS, "1,234", "can be read two ways"),
    (INTEGERS, START_DATE, "is a date, but the column holds numbers"),
    ([f"{i} kg" for i in INTEGERS], "5 lb", "but the column holds numbers"),
    (DATES, "01/02/2024", "can be read two ways"),
    (DATES, "soon", "but the column holds dates"),
    (DATES, 5, "but the column holds dates"),
    (DATES, 2**63 - 1, "but the column holds dates"),
    (DATES, np.datetime64(2**63 - 1, "ms"), "but the column holds dates"),
    (DATES, "+292278994-08-17T07:12:55.807Z", "but the column holds dates"),
    ([[i, 1] for i in INTEGERS], [1, 2, 3], "a list of 3 numbers, but the column holds vectors of 2"),
    ([[i] for i in INTEGERS], [17, 23], "a list of 2 numbers, but the column holds vectors of 1"),
    ([f'{{"a": {i}}}' for i in INTEGERS], '{"a": ', "but the column holds objects"),
]


@pytest.mark.parametrize(("training_values", "invalid_value", "cause"), INVALID_VALUES)
def test_invalid_value_loses_only_its_field_and_a_wholly_invalid_column_is_rejected(
    training_values, invalid_value, cause
):
    model = train_on_values(training_values[:50], 50)
    snapshot_before = model.to_bytes()
    rows = [{"x": None}, *[{"x": invalid_value}] * 8]
    for method in (model.predict_many, lambda X: model.learn_many(X, [0] * 9)):
        with pytest.raises(InputError, match=f"'x' in row 1 .*{cause}"):
            method(rows)
    assert model.to_bytes() == snapshot_before

    reference = LiquidClassifier.from_bytes(snapshot_before)
    for classifier, value in (model, invalid_value), (reference, None):
        classifier.learn_one({"x": value, "z": 1.5}, 1)
        classifier.learn_many([{"x": training_values[0]}, *[{"x": value, "z": 0.5}] * 8], [1] + [0] * 8)
    assert model.predict_proba_one({"x": invalid_value, "z": 1}) == reference.predict_proba_one({"z": 1})
    assert model.missing == reference.missing
    (problem,) = LiquidClassifier.from_bytes(model.to_bytes()).column_problems
    assert (problem.column, problem.cause) == ("x", "invalid")
    assert problem.message.startswith("9 value(s)")


def test_value_of_an_unsupported_type_is_rejected():
    model = train_on_values(["a", "b"] * 10, 50)
    with pytest.raises(InputError, match="'x' in row 1 is a bytes"):
        model.learn_many([{"x": "a"}, {"x": b"a"}], [0, 1])


def test_missing_marker_is_counted_and_keeps_the_column_numeric():
    X, y = generate_blobs([0, 1], 300)
    model = LiquidClassifier(seed=0)
    model.learn_one({"x0": "n/a", "x1": 0.5}, 0)
    train_in_batches(model, X, y).learn_many([X.iloc[0].to_dict() | {"x0": "n/a"}], [y[0]])
    assert set(model.kinds.values()) == {"number"}
    assert model.missing == {"x0": 2}
    assert compute_accuracy(model, X, y) == 1


@pytest.mark.parametrize(
    ("variant", "majority_label"),
    [("1", 1), (1, "1"), (" late ", "late"), ("LATE", "late"), ("fru\u0308h", "früh"), (1.0, 1)],
)
@pytest.mark.parametrize("row_index", [0, 40])
def test_label_variant_is_merged_into_the_majority_literal(variant, majority_label, row_index):
    y = [majority_label, "other"] * 30
    y[row_index] = variant
    model = train_in_batches(LiquidClassifier(seed=0), [{"x": i % 2} for i in range(60)], y, 1)
    assert repr(LiquidClassifier.from_bytes(model.to_bytes()).labels) == repr((majority_label, "other"))
    assert model.normalize_labels([variant, "new"]) == [majority_label, "new"]


def test_initial_classes_stay_distinct_and_na_is_missing_only_among_numeric_labels():
    model = LiquidClassifier(classes=["Ada", "ADA"])
    model.learn_many([{}] * 4, ["Ada", "ADA", "None", "-"])
    assert model.labels == ("Ada", "ADA", "-", "None")
    with pytest.raises(InputError, match="row 1 is missing: 'NA' is not a class"):
        LiquidClassifier().learn_many([{}] * 2, [1, "NA"])


def test_columns_setting_overrides_kinds_and_is_saved():
    zip_codes = RNG.permutation(np.arange(10_000, 10_012).repeat(80))
    X = pd.DataFrame({"zip": zip_codes, "note": [b"raw"] * 960, "user": [{"name": "x"}] * 960, "n": np.arange(960)})
    columns = {"zip": "Category", "note": "ignore", "user": "ignore", "n": "number"}
    original = train_in_batches(LiquidClassifier(columns=columns, seed=0), X, zip_codes % 2)
    model = LiquidClassifier.from_bytes(original.to_bytes())
    expected_kinds = {"zip": "category", "note": "ignored", "user": "ignored", "n": "number"}
    assert model.kinds == model.clone().columns == expected_kinds
    assert compute_accuracy(model, X, zip_codes % 2) > 0.98
    with pytest.raises(ValueError, match="'zip' cannot be 'postcode': choose from number, category"):
        LiquidClassifier(columns={"zip": "postcode"})


def test_kind_can_be_overridden_on_a_trained_model():
    model = train_on_values(INTEGERS, 50)
    model.columns = {"x": "category"}
    rows = [{"x": "SW1"}, {"x": 10115}] * 100
    y = [0, 1] * 100
    train_in_batches(model, rows, y)
    assert compute_accuracy(model, rows, y) == 1
    assert model.kinds == {"x": "category"}


@pytest.mark.parametrize(("interval", "number"), [("1 - 10%", 0.055), ("2 to 4", 3), ("<5", 5), ("3+", 3)])
def test_interval_in_a_numeric_column_parses_to_its_midpoint_or_bound(interval, number):
    models = [LiquidClassifier(seed=0) for _ in range(2)]
    for model, last_value in zip(models, (interval, number), strict=True):
        model.learn_many([{"share": f"{i % 2}%"} for i in range(20)], [0, 1] * 10)
        model.learn_one({"share": last_value}, 1)
    assert models[0].to_bytes() == models[1].to_bytes()
