"""Missing values are reported for every kind of column, and only if they occurred."""

import numpy as np
import pandas as pd
import pytest

from liquid_stream import LiquidClassifier

COLUMNS = ("departs", "sequence", "carrier", "destination", "tail_number", "remark", "distance", "route")


def generate_flights(start, stop):
    """Return a date, a counter, categories of 4, 100 and 3,000 values, a text, a number and a vector."""
    rng = np.random.default_rng(start)
    row_count = stop - start
    words = ["late", "crew", "gate", "change", "weather", "on", "time", "arrival"]
    X = pd.DataFrame(
        {
            "departs": pd.to_datetime(1.7e9 + 60 * np.arange(start, stop), unit="s"),
            "sequence": np.arange(start, stop),
            "carrier": rng.choice(list("abcd"), row_count),
            "destination": [f"d{index}" for index in rng.integers(100, size=row_count)],
            "tail_number": [f"n{index}" for index in rng.integers(3000, size=row_count)],
            "remark": [" ".join(rng.choice(words, 6)) for _ in range(row_count)],
            "distance": rng.normal(size=row_count),
            "route": rng.normal(size=(row_count, 3)).tolist(),
        }
    )
    return X, X["distance"] > 0


def describe_shifts(shifts):
    return [str(shift) for shift in shifts]


@pytest.fixture(scope="module")
def trained_snapshot():
    model = LiquidClassifier(seed=0)
    model.learn_many(*generate_flights(0, 2000))
    return model.to_bytes()


@pytest.fixture
def model(trained_snapshot):
    return LiquidClassifier.from_bytes(trained_snapshot)


@pytest.mark.parametrize("column", COLUMNS)
def test_shifts_name_a_missing_column_of_any_kind(model, column):
    X, _ = generate_flights(2000, 2300)
    assert model.shifts(X) == []
    half_missing = X.assign(**{column: X[column].astype(object).where(X.index % 2 == 0, None)})
    for broken_rows in X.drop(columns=column), half_missing:
        assert describe_shifts(model.shifts(broken_rows)) == [f"{column}: more often missing"]


@pytest.mark.parametrize("column", ["departs", "carrier", "tail_number"])
def test_drift_reason_names_a_missing_column_and_shifts_still_report_it(model, column):
    X, y = generate_flights(2000, 2800)
    model.learn_many(X.assign(**{column: None}), ~y)
    (reason,) = model.drift_reasons
    assert str(reason) == f"{column}: more often missing"
    assert describe_shifts(model.shifts(X.drop(columns=column))) == [f"{column}: more often missing"]


def test_ignored_column_is_not_reported(model):
    model.columns = {"carrier": "ignored"}
    X, _ = generate_flights(2000, 2300)
    assert model.shifts(X.drop(columns="carrier")) == []


def test_column_that_was_excluded_as_a_clock_is_not_reported_as_missing():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"period": np.append(np.arange(200) / 200, rng.random(1400)), "price": rng.normal(size=1600)})
    y = (X["price"] > 0) ^ (X.index >= 600)
    model = LiquidClassifier(seed=0)
    period_kinds = set()
    for start in range(0, len(X), 20):
        model.learn_many(X[start : start + 20], y[start : start + 20])
        period_kinds.add(model.kinds["period"])
    assert period_kinds == {"clock", "number"}
    assert set(describe_shifts(model.drift_reasons)) == {"the labels changed over the same inputs"}
    assert {context.apart for context in model.contexts} == {()}


def test_mixture_of_known_contexts_is_not_shifted():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": np.repeat(["north", "south"], 1500), "amount": rng.normal(size=3000)})
    model = LiquidClassifier(seed=0)
    model.learn_many(X, (X["amount"] > 0) ^ (X["shop"] == "south"))
    assert len(model.contexts) == 2
    assert model.shifts(X[::10]) == []
