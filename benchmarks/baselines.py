"""Baseline classifiers for tabular streams.

Each one predicts a batch and then learns it, and returns its probabilities with shape (n_rows, n_classes). `y` holds
class indices.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import vowpalwabbit
from lightgbm import LGBMClassifier

BATCH_SIZE = 32
WINDOW_ROWS = 2048
MAX_CATEGORIES = 32
CAPYMOA_REQUIREMENT = "capymoa==0.15.1"
MLSERVER_REQUIREMENTS = ("mlserver==1.7.1", "mlserver-sklearn")


def ensure_virtualenv(*packages: str) -> Path:
    """Return the interpreter of a virtual environment in .cache with `packages`, creating it if necessary.

    This isolates baselines whose requirements conflict with the project's.
    """
    directory = Path(".cache", packages[0].partition("=")[0])
    python = directory / "bin" / "python"
    if not python.exists():
        uv_command = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv_command, "venv", "--python", sys.executable, directory], check=True)
        subprocess.run([*uv_command, "pip", "install", "--python", python, *packages], check=True)
    return python


def preprocess_features(X: pd.DataFrame) -> pd.DataFrame:
    """Replace each date with its hour and weekday, make non-numeric columns categorical, and number the columns."""
    for name in X.select_dtypes(["datetime", "datetimetz"]):
        X = X.assign(**{f"{name} hour": X[name].dt.hour, name: X[name].dt.day_of_week})
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
    return X.set_axis(range(X.shape[1]), axis=1)


def run_lightgbm(X: pd.DataFrame, y: np.ndarray, window: int) -> np.ndarray:
    """Refit LightGBM on the last `window` rows whenever the stream has grown by a fifth, or by `WINDOW_ROWS` rows."""
    X = preprocess_features(X)
    probabilities = np.zeros((len(y), y.max() + 1))
    start = BATCH_SIZE
    while start < len(y):
        train_rows = slice(max(0, start - window), start)
        batch_count = max(1, start // 5 // BATCH_SIZE)
        stop = start + min(WINDOW_ROWS, batch_count * BATCH_SIZE)
        model = LGBMClassifier(n_estimators=100 if y.max() < 7 else 50, reg_lambda=1, n_jobs=1, verbose=-1)
        model.fit(X[train_rows], y[train_rows])
        probabilities[start:stop, model.classes_] = model.predict_proba(X[start:stop])[:, : len(model.classes_)]
        start = stop
    return probabilities


def format_vowpal_wabbit_examples(X: pd.DataFrame) -> list[str]:
    """Return one unlabelled example per row, with hashed categories and numbers standardised over the whole stream."""
    X = preprocess_features(X)
    categorical = X.select_dtypes("category")
    numeric = X.select_dtypes(exclude="category").astype(float)
    numeric = ((numeric - numeric.mean()) / numeric.std()).fillna(0)
    template = " ".join(["|", *(f"n{name}:%.5g" for name in numeric), *(f"c{name}=%d" for name in categorical)])
    matrix = np.column_stack([numeric, *(categorical[name].cat.codes for name in categorical)])
    return [template % tuple(row) for row in matrix]


def create_vowpal_wabbit(class_count: int) -> vowpalwabbit.Workspace:
    """Return one-against-all logistic regression. Its labels start at 1."""
    return vowpalwabbit.Workspace(oaa=class_count, probabilities=True, loss_function="logistic", quiet=True)


def run_vowpal_wabbit(X: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    examples = format_vowpal_wabbit_examples(X)
    class_count = int(y.max()) + 1
    model = create_vowpal_wabbit(class_count)
    probabilities = np.zeros((len(y), class_count))
    for start in range(0, len(y), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        probabilities[batch] = [model.predict(example) for example in examples[batch]]
        for example, label in zip(examples[batch], y[batch], strict=True):
            model.learn(f"{label + 1} {example}")
    return probabilities


def run_moa(X: pd.DataFrame, y: np.ndarray, algorithm: str) -> tuple[np.ndarray, float]:
    """Run a MOA ensemble, and return its probabilities and its elapsed seconds.

    `algorithm` is "forest" (adaptive random forest) or "patches" (streaming random patches). The `MAX_CATEGORIES` most
    frequent categories of each column are one-hot encoded.
    """
    X = preprocess_features(X)
    for name in X.select_dtypes("category"):
        X[name] = X[name].cat.set_categories(X[name].value_counts().index[:MAX_CATEGORIES])
    python = ensure_virtualenv(CAPYMOA_REQUIREMENT)
    script = Path(__file__).with_name("moa_baseline.py")
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, pd.get_dummies(X).astype(float).fillna(0), y)
        subprocess.run([python, script, file.name, algorithm, str(BATCH_SIZE)], check=True)
        output = np.load(file.name)
        return output["probabilities"], float(output["seconds"])
