import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from liquid_stream import InputError, LiquidClassifier
from liquid_stream.sklearn import LiquidEstimator


def generate_tickets(row_count=600, seed=0):
    """Return tickets sorted by label. The text separates `billing`, and the amount separates the other two."""
    rng = np.random.default_rng(seed)
    y = np.repeat(["refund", "billing", "fraud"], row_count // 3)
    subjects = np.where(y == "billing", "invoice", "card")
    X = pd.DataFrame(
        {
            "message": [f"please check the {subject} of order {rng.integers(50)} today" for subject in subjects],
            "amount": rng.normal(np.where(y == "fraud", 100, 20), 10),
            "country": rng.choice(np.array(["de", "fr", None]), len(y)),
            "age": np.where(rng.random(len(y)) < 0.3, np.nan, rng.integers(18, 80, len(y))),
        }
    )
    return X, y


@pytest.fixture(scope="module")
def estimator():
    return LiquidEstimator(random_state=0).fit(*generate_tickets())


def test_estimator_passes_scikit_learn_checks():
    results = check_estimator(LiquidEstimator(n_voters=2), on_skip=None)
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}
    check_dataframe_column_names_consistency("LiquidEstimator", LiquidEstimator(n_voters=2))


def test_fit_learns_text_and_numbers_from_a_table_sorted_by_label(estimator):
    X, y = generate_tickets(seed=1)
    assert estimator.classes_.tolist() == ["billing", "fraud", "refund"]
    assert estimator.score(X, y) > 0.97
    assert estimator.predict_proba(X)[y == "fraud", 1].mean() > 0.9
    assert estimator.model_.drifts == ()


def test_cross_validation_is_accurate_on_many_sorted_classes():
    X, y = load_digits(return_X_y=True)
    order = np.argsort(y, kind="stable")
    assert cross_val_score(LiquidEstimator(random_state=0), X[order], y[order], cv=3).min() > 0.9


def test_grid_search_over_a_pipeline_selects_the_informative_columns():
    transformer = make_column_transformer(
        (StandardScaler(), ["amount"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(transformer.set_output(transform="pandas"), LiquidEstimator(random_state=0))
    grid = {"liquidestimator__columns": [{"message": "ignore"}, None]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, error_score="raise").fit(*generate_tickets())
    assert search.best_params_ == {"liquidestimator__columns": None}
    assert np.mean(search.predict(generate_tickets(seed=1)[0]) == generate_tickets(seed=1)[1]) > 0.97


def test_partial_fit_adds_a_new_class_in_sorted_position():
    X, y = generate_tickets()
    X_test, y_test = generate_tickets(seed=1)
    rows = np.random.default_rng(0).permutation(len(y))
    initial_rows = rows[y[rows] != "billing"][:100]
    estimator = LiquidEstimator(random_state=0).partial_fit(X.iloc[initial_rows], y[initial_rows])
    assert estimator.classes_.tolist() == ["fraud", "refund"]
    for batch in np.split(rows, 6):
        estimator.partial_fit(X.iloc[batch], y[batch])
    assert estimator.classes_.tolist() == ["billing", "fraud", "refund"]
    assert estimator.score(X_test, y_test) > 0.95
    with pytest.raises(ValueError, match=r"did not have in the first call: \['spam'\]"):
        estimator.partial_fit(X, y, classes=["spam"])


def test_declared_classes_have_outputs_and_a_rejected_first_batch_leaves_no_model():
    estimator = LiquidEstimator()
    with pytest.raises(InputError, match="weight"):
        estimator.partial_fit([[0.0], [1.0]], [0, 2], sample_weight=[1, -1])
    with pytest.raises(NotFittedError):
        estimator.predict([[0.0]])
    assert estimator.partial_fit([[0.0], [1.0]], [0, 2], classes=[0, 1, 2]).predict_proba([[0.0]]).shape == (1, 3)


def test_fit_without_shuffling_follows_a_drift():
    x = np.random.default_rng(0).normal(size=(3000, 1))
    y = (x[:, 0] > 0) ^ (np.arange(3000) >= 2000)
    assert LiquidEstimator(shuffle=False, random_state=0).fit(x, y).score(x[2000:], y[2000:]) > 0.95


def test_labels_that_differ_only_in_case_remain_distinct():
    y = np.array(["Late", "late", "N/A"] * 50)
    X = np.array([[0.0], [5.0], [10.0]] * 50)
    assert LiquidEstimator(random_state=0).fit(X, y).predict(X).tolist() == y.tolist()


def test_polars_frames_and_arrays_give_the_probabilities_of_the_pandas_frame(estimator):
    X, _ = generate_tickets(30, seed=1)
    expected = estimator.predict_proba(X)
    np.testing.assert_allclose(estimator.predict_proba(pl.from_pandas(X)), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_allclose(estimator.predict_proba(X.to_numpy()), expected, atol=1e-6)


def test_pickled_estimator_continues_to_learn_like_the_original():
    X, y = generate_tickets(90)
    original = LiquidEstimator(random_state=0).fit(X, y)
    loaded = pickle.loads(pickle.dumps(original))
    assert isinstance(original.model_, LiquidClassifier)
    expected = original.partial_fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(loaded.partial_fit(X, y).predict_proba(X), expected)


@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")  # inside MLflow
def test_mlflow_logs_and_loads_the_estimator_in_its_default_format(estimator, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    import mlflow.sklearn

    X, y = generate_tickets(30, seed=1)
    with mlflow.start_run():
        model_info = mlflow.sklearn.log_model(
            estimator,
            name="tickets",
            signature=mlflow.models.infer_signature(X, y),
            skops_trusted_types=["liquid_stream.sklearn.LiquidEstimator"],
            pip_requirements=["skops"],
        )
    assert model_info.flavors["sklearn"]["serialization_format"] == "skops"
    loaded = mlflow.sklearn.load_model(model_info.model_uri)
    np.testing.assert_array_equal(loaded.predict_proba(X), estimator.predict_proba(X))
    assert mlflow.pyfunc.load_model(model_info.model_uri).predict(X).tolist() == y.tolist()
