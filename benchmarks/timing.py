"""The workloads on which every model is timed. This imports nothing from the project, so any environment can run it."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

WIDE_BATCH_SIZE = 128
NARROW_BATCH_SIZE = 32

LabelledArrays = tuple[np.ndarray, np.ndarray]
"""X with shape (n_rows, n_features), and y with shape (n_rows,)."""


class BenchmarkData(NamedTuple):
    """A stream with many features, its test rows, and a stream with few features."""

    wide_train: LabelledArrays
    wide_test: LabelledArrays
    narrow: LabelledArrays


class Throughput(NamedTuple):
    rows_per_second: float
    accuracy: float


class BenchmarkResult(NamedTuple):
    """One row of the results table. A higher `ratio` is better, unless `lower_is_better` is set."""

    workload: str
    baseline_name: str
    unit: str
    baseline_value: float
    measured_value: float
    target_ratio: float
    baseline_accuracy: float = np.nan
    accuracy: float = np.nan
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.measured_value / self.baseline_value

    def __str__(self) -> str:
        meets_target = self.ratio <= self.target_ratio if self.lower_is_better else self.ratio >= self.target_ratio
        operator = "<=" if self.lower_is_better else ">="
        text = (
            f"{self.workload:49}{self.baseline_name:22}"
            f"{_format_value(self.baseline_value):>9}{_format_value(self.measured_value):>9} {self.unit:11}"
            f"{self.ratio:6.2f}x  target {operator} {self.target_ratio:<4}{'' if meets_target else 'MISSED':7}"
        )
        if not math.isnan(self.accuracy):
            text += f"accuracy {self.baseline_accuracy:.1%} and {self.accuracy:.1%}"
        return text


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if value > 100 else f"{value:.2f}"


def _to_frame(X: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(X, columns=[f"x{i}" for i in range(X.shape[1])])


def split_into_batches(data: LabelledArrays, batch_size: int) -> list[tuple[pd.DataFrame, pd.Series]]:
    X, y = data
    return [(_to_frame(X[i : i + batch_size]), pd.Series(y[i : i + batch_size])) for i in range(0, len(y), batch_size)]


def _time_calls(function: Callable[..., Any], argument_tuples: list[Any]) -> tuple[float, list[Any]]:
    """Call `function` with each tuple of arguments, and return the elapsed seconds and the results."""
    time.sleep(0.3)  # the previous model's worker threads may still be busy-waiting
    start_time = time.perf_counter()
    results = [function(*arguments) for arguments in argument_tuples]
    return time.perf_counter() - start_time, results


def time_wide_stream(model: Any, data: BenchmarkData) -> dict[str, Throughput]:
    """Learn the wide stream in batches of `WIDE_BATCH_SIZE`, then predict its shuffled test rows."""
    _, y_train = data.wide_train
    _, y_test = data.wide_test
    learn_seconds, _ = _time_calls(model.learn_many, split_into_batches(data.wide_train, WIDE_BATCH_SIZE))
    test_batches = [(X,) for X, _ in split_into_batches(data.wide_test, WIDE_BATCH_SIZE)]
    predict_seconds, predictions = _time_calls(model.predict_many, test_batches)
    accuracy = float(np.mean(np.concatenate(predictions) == y_test))
    return {
        "learn": Throughput(len(y_train) / learn_seconds, accuracy),
        "predict": Throughput(len(y_test) / predict_seconds, accuracy),
    }


def time_prequential_batches(model: Any, X: pd.DataFrame, y: np.ndarray) -> Throughput:
    """Predict, then learn, batches of `NARROW_BATCH_SIZE`. The first batch is only learned, and is not timed."""

    def predict_then_learn(X_batch: pd.DataFrame, y_batch: pd.Series) -> Any:
        batch_predictions = model.predict_many(X_batch)
        model.learn_many(X_batch, y_batch)
        return batch_predictions

    slices = [slice(start, start + NARROW_BATCH_SIZE) for start in range(0, len(y), NARROW_BATCH_SIZE)]
    first_batch, *timed_batches = [(X[rows], pd.Series(y[rows], X.index[rows])) for rows in slices]
    model.learn_many(*first_batch)
    seconds, predictions = _time_calls(predict_then_learn, timed_batches)
    y_timed = y[NARROW_BATCH_SIZE:]
    return Throughput(len(y_timed) / seconds, float(np.mean(np.concatenate(predictions) == y_timed)))


def time_prequential_rows(model: Any, X: pd.DataFrame, y: np.ndarray) -> Throughput:
    """Predict, then learn, each row."""

    def predict_then_learn(x: dict[str, Any], label: int) -> Any:
        prediction = model.predict_one(x)
        model.learn_one(x, label)
        return prediction

    rows = list(zip(X.to_dict("records"), y.tolist(), strict=True))
    seconds, predictions = _time_calls(predict_then_learn, rows)
    return Throughput(len(rows) / seconds, float(np.mean(np.array(predictions, object) == y)))


def time_narrow_stream(create_model: Callable[[], Any], data: BenchmarkData) -> dict[str, Throughput]:
    """Time one new model on the narrow stream in batches, and another row by row."""
    matrix, y = data.narrow
    X = _to_frame(matrix)
    return {"many": time_prequential_batches(create_model(), X, y), "one": time_prequential_rows(create_model(), X, y)}
