"""The default model on tabular and event streams, against baselines and with each learner ablated.

python -m benchmarks.streams FILE ... [--auc FILE ...] [--in-turn FILE ...]

Each FILE is a Parquet file with a `label` column. It is predicted and then learned in batches of 32, and scored by
accuracy, or by ROC AUC if it follows --auc. For a file that follows --in-turn, the rows whose `part` is `train` are
learned with their classes in ten consecutive groups, and then the other rows are predicted. The baselines are not run
on those files, nor on a stream whose only feature is `text`.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import baselines
from benchmarks.baselines import BATCH_SIZE, WINDOW_ROWS
from liquid_stream import LiquidClassifier, Territories, warm_up
from liquid_stream.learners.registry import LEARNER_CLASSES

BASELINE_NAMES = ("LightGBM", "MOA", "Vowpal Wabbit")


def predict_prequentially(model: LiquidClassifier, X: pd.DataFrame, y: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the probabilities predicted before each batch was learned, with shape (n_rows, n_classes)."""
    probabilities = np.zeros((len(y), y.max() + 1))
    rows = X.to_dict("records") if batch_size == 1 else X
    for start in range(0, len(y), batch_size):
        batch = slice(start, start + batch_size)
        verdict = model.predict_learn_many(rows[batch], y[batch])
        probabilities[batch, list(verdict.labels)] = verdict.probabilities
    return probabilities


def iter_ablated_models() -> Iterator[LiquidClassifier]:
    """Yield the model with all learners, and then a model without each learner."""
    for excluded_learner in None, *LEARNER_CLASSES:
        yield LiquidClassifier(Territories(LEARNER_CLASSES.keys() - {excluded_learner}), seed=0)


def score_prequential(frame: pd.DataFrame, use_auc: bool, include_moa: bool) -> list[float]:
    """Return the scores of the baselines, the fast preset, the default model row by row, and `iter_ablated_models`."""
    X = frame.drop(columns="label")
    y = pd.factorize(frame["label"], sort=True)[0]

    def compute_score(probabilities: np.ndarray) -> float:
        if use_auc:
            return roc_auc_score(y[BATCH_SIZE:], probabilities[BATCH_SIZE:, 1])
        is_correct = (probabilities.argmax(axis=1) == y) & probabilities.any(axis=1)
        return is_correct.mean()

    lightgbm_score = moa_score = vowpal_wabbit_score = np.nan
    if list(X) != ["text"]:
        lightgbm_score = max(compute_score(baselines.run_lightgbm(X, y, window)) for window in (WINDOW_ROWS, len(y)))
        if include_moa:
            moa_score = max(compute_score(baselines.run_moa(X, y, name)[0]) for name in ("forest", "patches"))
        vowpal_wabbit_score = compute_score(baselines.run_vowpal_wabbit(X, y))
    fast_score = compute_score(predict_prequentially(LiquidClassifier(preset="fast", seed=0), X, y, BATCH_SIZE))
    row_score = compute_score(predict_prequentially(LiquidClassifier(seed=0), X, y, 1))
    batch_scores = [compute_score(predict_prequentially(model, X, y, BATCH_SIZE)) for model in iter_ablated_models()]
    return [lightgbm_score, moa_score, vowpal_wabbit_score, fast_score, row_score, *batch_scores]


def score_class_incremental(frame: pd.DataFrame) -> list[float]:
    """Return test accuracies in the order of `score_prequential`, with NaN for all but the ablated models."""
    classes = np.random.default_rng(0).permutation(np.unique(frame["label"]))
    classes_per_group = max(2, len(classes) // 10)
    group_by_class = {label: index // classes_per_group for index, label in enumerate(classes)}
    is_train = frame.pop("part") == "train"
    train = frame[is_train].sort_values("label", key=lambda y: y.map(group_by_class), kind="stable")
    test = frame[~is_train]
    scores = [np.nan] * (len(BASELINE_NAMES) + 2)
    for model in iter_ablated_models():
        model.learn_many(train.drop(columns="label"), train["label"])
        scores.append(np.mean(model.predict_many(test.drop(columns="label")) == test["label"]))
    return scores


def benchmark_stream(path: Path, protocol: str, include_moa: bool) -> str:
    """Return the stream's row of the Markdown table. A learner's column is the score that is lost without it."""
    frame = pd.read_parquet(path)
    if protocol == "class_incremental":
        scores = score_class_incremental(frame)
    else:
        scores = score_prequential(frame, protocol == "auc", include_moa)
    lightgbm, moa, vowpal_wabbit, fast_score, row_score, batch_score, *ablated_scores = 100 * np.array(scores)
    ablation_losses = [batch_score - score for score in ablated_scores]
    values = [lightgbm, moa, vowpal_wabbit, fast_score, batch_score, row_score, *ablation_losses]
    cells = [" " if np.isnan(value) else f" {value:z.1f} " for value in values]
    return f"| {path.stem} |{'|'.join(cells)}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in "files", "--auc", "--in-turn":
        parser.add_argument(option, type=Path, nargs="*", default=[], metavar="FILE")
    parser.add_argument("--moa", action="store_true", help="also run MOA, which needs Java and is by far the slowest")
    args = parser.parse_args()
    paths_by_protocol = {"accuracy": args.files, "auc": args.auc, "class_incremental": args.in_turn}
    jobs = [(path, protocol, args.moa) for protocol, paths in paths_by_protocol.items() for path in paths]
    warm_up()
    if args.moa:
        baselines.ensure_virtualenv(baselines.CAPYMOA_REQUIREMENT)
    print(f"| Stream | {' | '.join(BASELINE_NAMES)} | Fast | Batches | Row by row | {' | '.join(LEARNER_CLASSES)} |")
    with ProcessPoolExecutor() as pool:
        for table_row in pool.map(benchmark_stream, *zip(*jobs, strict=True)):
            print(table_row, flush=True)


if __name__ == "__main__":
    main()
