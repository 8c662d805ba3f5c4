"""Decision rules, and explanations on synthetic streams with known causal columns."""

import numpy as np
import pandas as pd
import pytest

from liquid_stream import InputError, LiquidClassifier


def generate_stream(row_count, seed=0, invert_labels=False):
    """`up` raises the log-odds of the positive class; `down` and `shop == "safe"` lower them. The rest is noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 16))).add_prefix("noise")
    X["up"] = rng.normal(50, 10, row_count)
    X["down"] = rng.normal(size=row_count)
    X["shop"] = rng.choice(["a", "b", "safe"], row_count)
    X["id"] = [f"u{seed}-{row}" for row in range(row_count)]
    log_odds = (X["up"] - 50) / 3 - 2 * X["down"] - 5 * (X["shop"] == "safe")
    return X, pd.Series((rng.logistic(size=row_count) < log_odds) ^ invert_labels)


@pytest.fixture(scope="module")
def trained_snapshot():
    model = LiquidClassifier(seed=0)
    model.learn_many(*generate_stream(6000))
    return model.to_bytes()


@pytest.fixture
def model(trained_snapshot):
    return LiquidClassifier.from_bytes(trained_snapshot)


def test_reasons_identify_causal_columns_with_correct_signs(model):
    X, _ = generate_stream(200, seed=1)
    reasons_by_row = model.reasons_many(X)
    assert np.mean([reasons[0].column in ("up", "down", "shop") for reasons in reasons_by_row]) > 0.95
    assert model.reasons_one(X.iloc[7].to_dict())[0].column == reasons_by_row[7][0].column

    row = X.iloc[0].to_dict() | {"up": 75.0, "down": 0.8, "shop": "safe"}
    contributions = dict(model.reasons_one(row, most=3))
    assert model.predict_one(row)
    assert contributions["up"] > 0 > max(contributions["down"], contributions["shop"])


def test_contribution_equals_log_odds_decrease_without_column(model):
    def predict_log_odds(x, label):
        probability = model.predict_proba_one(x)[label]
        return np.log(probability) - np.log1p(-probability)

    X, _ = generate_stream(1, seed=2)
    row = X.iloc[0].to_dict()
    label = model.predict_one(row)
    for column, contribution in model.reasons_one(row):
        occluded_row = {name: value for name, value in row.items() if name != column}
        expected = predict_log_odds(row, label) - predict_log_odds(occluded_row, label)
        assert contribution == pytest.approx(expected, abs=1e-3)
    assert LiquidClassifier().reasons_many([row]) == [[]]


def test_drift_reason_reports_shifted_columns_or_label_change(model):
    model.learn_many(*generate_stream(2000, seed=3, invert_labels=True))
    X, y = generate_stream(2000, seed=4)
    model.learn_many(X.assign(noise3=X["noise3"] + 2, shop=X["shop"].replace("a", "c")), y)
    restored_model = LiquidClassifier.from_bytes(model.to_bytes())
    for label_reason, input_reason in model.drift_reasons, restored_model.drift_reasons:
        assert str(label_reason) == "the labels changed over the same inputs"
        shifts = {(shift.column, shift.how) for shift in input_reason.moved}
        assert shifts == {("noise3", "higher"), ("shop", "other values")}

    spans = sorted(span for context in model.contexts for span in context.seen)
    assert [start for start, _ in spans] == [0, *(drift.row for drift in model.drifts)]
    assert spans[-1][1] == model.rows_learned
    assert "noise3" in {shift.column for context in model.contexts for shift in context.apart}


@pytest.mark.parametrize(
    ("corrupt_columns", "expected_shifts"),
    [
        (lambda X: X, []),
        (lambda X: X.assign(up=100 * X["up"]), [("up", "higher")]),
        (lambda X: X.drop(columns="down"), [("down", "more often missing")]),
        (lambda X: X.assign(down=0.0), [("down", "less varied")]),
        (lambda X: X.assign(shop="unknown"), [("shop", "other values")]),
    ],
)
def test_shifts_detect_corrupted_column_without_labels(model, corrupt_columns, expected_shifts):
    for seed in range(5, 10):
        X, _ = generate_stream(300, seed)
        assert [(shift.column, shift.how) for shift in model.shifts(corrupt_columns(X))] == expected_shifts


def test_threshold_and_abstain_apply_to_all_prediction_methods(model):
    X, y = generate_stream(300, seed=11)
    probabilities = model.predict_proba_many(X)[True]
    model.threshold = 0.1
    assert model.predict_many(X).tolist() == (probabilities >= 0.1).tolist() == model.explain_many(X).predictions

    model.abstain = 0.8
    restored_model = LiquidClassifier.from_bytes(model.to_bytes())
    assert restored_model.predict_many(X).isna().tolist() == probabilities.between(0.2, 0.8, "neither").tolist()
    most_uncertain_row = X.iloc[(probabilities - 0.5).abs().argmin()].to_dict()
    assert restored_model.predict_one(most_uncertain_row) is None
    assert None in restored_model.predict_learn_many(X, y).predictions


def test_positive_class_is_explicit_then_truthy_then_minority():
    def find_positive_label(labels, **parameters):
        model = LiquidClassifier(threshold=0, **parameters)  # always predicts the positive class
        model.learn_many([{"a": 1}] * len(labels), labels)
        return model.predict_one({"a": 1})

    assert find_positive_label([1, 1, 0]) == 1
    assert find_positive_label(["Yes", "Yes", "no"]) == "Yes"
    assert find_positive_label(["ok", "ok", "bad"]) == "bad"
    assert find_positive_label(["ok", "ok", "bad"], positive="OK") == "ok"
    with pytest.raises(InputError, match="there are 3"):
        find_positive_label([1, 2, 3])
    with pytest.raises(ValueError, match="between 0 and 1"):
        LiquidClassifier(abstain=80)


def test_worth_labelling_selects_rows_with_high_error_rate(model):
    X, y = generate_stream(2000, seed=12)
    error_mask = model.predict_many(X) != y
    assert error_mask[model.worth_labelling(X, 100)].mean() > 2.5 * error_mask.mean()
