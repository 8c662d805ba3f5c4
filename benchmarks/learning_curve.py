"""The default model's score on unseen rows after it has learned a number of rows once, beside baselines.

python -m benchmarks.learning_curve FILE ... [--rows COUNT ...]

Each FILE is a Parquet file with a `label` column. The test rows are those after the largest COUNT, which is nine tenths
of the rows by default. The score is ROC AUC for two classes, and otherwise accuracy. LightGBM is refitted on all rows
so far, in two sizes, and the better score is reported. A stream whose only feature is `text` is compared with naive
Bayes on words instead.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from benchmarks import baselines
from liquid_stream import LiquidClassifier

BATCH_SIZE = 128
LIGHTGBM_SIZES = ({"n_estimators": 100, "num_leaves": 31}, {"n_estimators": 400, "num_leaves": 63})

type Curve = Callable[[pd.DataFrame, np.ndarray, list[int]], Iterator[float]]
"""Given features, class indices and ascending row counts, yields the test score after each count."""


def compute_score(y_test: np.ndarray, probabilities: np.ndarray, classes: np.ndarray) -> float:
    """Score `probabilities`, whose columns belong to the class indices `classes`."""
    if y_test.max() == 1:
        return roc_auc_score(y_test, probabilities[:, list(classes).index(1)])
    return np.mean(classes[probabilities.argmax(axis=1)] == y_test)


def iter_liquid_stream_scores(X: pd.DataFrame, y: np.ndarray, row_counts: list[int]) -> Iterator[float]:
    model = LiquidClassifier(seed=0)
    for start, stop in itertools.pairwise([0, *row_counts]):
        for batch_start in range(start, stop, BATCH_SIZE):
            batch = slice(batch_start, min(batch_start + BATCH_SIZE, stop))
            model.learn_many(X[batch], y[batch])
        probabilities = model.predict_proba_many(X[row_counts[-1] :])
        yield compute_score(y[row_counts[-1] :], probabilities.to_numpy(), probabilities.columns.to_numpy())


def iter_lightgbm_scores(X: pd.DataFrame, y: np.ndarray, row_counts: list[int]) -> Iterator[float]:
    X = baselines.preprocess_features(X)
    test_rows = slice(row_counts[-1], None)
    for row_count in row_counts:
        scores = []
        for size in LIGHTGBM_SIZES:
            model = LGBMClassifier(**size, reg_lambda=1, n_jobs=1, verbose=-1).fit(X[:row_count], y[:row_count])
            scores.append(compute_score(y[test_rows], model.predict_proba(X[test_rows]), model.classes_))
        yield max(scores)


def iter_vowpal_wabbit_scores(X: pd.DataFrame, y: np.ndarray, row_counts: list[int]) -> Iterator[float]:
    examples = baselines.format_vowpal_wabbit_examples(X)
    classes = np.arange(y.max() + 1)
    model = baselines.create_vowpal_wabbit(len(classes))
    for start, stop in itertools.pairwise([0, *row_counts]):
        for example, label in zip(examples[start:stop], y[start:stop], strict=True):
            model.learn(f"{label + 1} {example}")
        probabilities = np.array([model.predict(example) for example in examples[row_counts[-1] :]])
        yield compute_score(y[row_counts[-1] :], probabilities, classes)


def iter_naive_bayes_scores(X: pd.DataFrame, y: np.ndarray, row_counts: list[int]) -> Iterator[float]:
    test_rows = slice(row_counts[-1], None)
    for row_count in row_counts:
        model = make_pipeline(CountVectorizer(), MultinomialNB(alpha=0.1)).fit(X["text"][:row_count], y[:row_count])
        yield compute_score(y[test_rows], model.predict_proba(X["text"][test_rows]), model.classes_)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--rows", type=int, nargs="+", metavar="COUNT")
    args = parser.parse_args()
    for path in args.files:
        X = pd.read_parquet(path)
        y = pd.factorize(X.pop("label"), sort=True)[0]
        row_counts = sorted(args.rows or [len(y) * 9 // 10])
        curves: dict[str, Curve] = {"liquid_stream": iter_liquid_stream_scores}
        if list(X) == ["text"]:
            curves["Naive Bayes"] = iter_naive_bayes_scores
        else:
            curves |= {"LightGBM": iter_lightgbm_scores, "Vowpal Wabbit": iter_vowpal_wabbit_scores}
        print(f"| {path.stem}, rows | {' | '.join(f'{row_count:,}' for row_count in row_counts)} |")
        for name, iter_scores in curves.items():
            cells = [f"{100 * score:.1f}" for score in iter_scores(X, y, row_counts)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
