"""The speed of the library and of the service against every baseline, in one run.

python -m benchmarks.speed --mnist DIR --streams DIR [numbers events fast classes text vectors start service]

The --streams directory contains elec, flights, letters and banking77 as Parquet files, each with a `label` column.
Requires the `benchmarks` extra, Java, Maven and wrk. The first run installs deep-river, CapyMOA and MLServer in .cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import vowpalwabbit
from river import feature_extraction, forest, naive_bayes
from sklearn.neural_network import MLPClassifier

from benchmarks import baselines, service_speed
from benchmarks.timing import (
    BenchmarkData,
    BenchmarkResult,
    Throughput,
    time_narrow_stream,
    time_prequential_batches,
    time_prequential_rows,
    time_wide_stream,
)
from liquid_stream import LiquidClassifier, StudentExpert, warm_up
from liquid_stream.datasets import split_mnist

CASES = ("numbers", "events", "fast", "classes", "text", "vectors", "start", "service")
ROUND_COUNT = 3
NARROW_ROW_COUNT = 19_200


class ScikitLearnBaseline:
    """One MLP with as many parameters as eight voters."""

    def __init__(self) -> None:
        self.net = MLPClassifier((512, 64), random_state=0)
        self.predict_many = self.net.predict

    def learn_many(self, X: pd.DataFrame, y: pd.Series) -> None:
        self.net.partial_fit(X, y, classes=range(10))


class VowpalWabbitBaseline:
    """The default linear one-against-all model. Its time includes formatting frames and dicts as text examples."""

    def __init__(self, class_count: int) -> None:
        self.workspace = vowpalwabbit.Workspace(oaa=class_count, quiet=True)

    def _format_examples(self, X: pd.DataFrame) -> list[str]:
        template = "| " + " ".join(f"{name}:%.6g" for name in X.columns)
        return [template % tuple(row) for row in X.to_numpy().tolist()]

    def learn_many(self, X: pd.DataFrame, y: pd.Series) -> None:
        for example, label in zip(self._format_examples(X), y.tolist(), strict=True):
            self.workspace.learn(f"{label + 1} {example}")

    def predict_many(self, X: pd.DataFrame) -> list[int]:
        return [self.workspace.predict(example) - 1 for example in self._format_examples(X)]

    def learn_one(self, x: dict[str, float], y: int) -> None:
        self.workspace.learn(f"{y + 1} | " + " ".join([f"{name}:{value:.6g}" for name, value in x.items()]))

    def predict_one(self, x: dict[str, float]) -> int:
        return self.workspace.predict("| " + " ".join([f"{name}:{value:.6g}" for name, value in x.items()])) - 1


class VowpalWabbitEventBaseline(VowpalWabbitBaseline):
    """Uses hashed categories, the hour and weekday of dates, and log1p of numbers. It formats each batch once."""

    def __init__(self, class_count: int) -> None:
        super().__init__(class_count)
        self._cached_batch: pd.DataFrame | None = None
        self._cached_examples: list[str] = []

    def _format_examples(self, X: pd.DataFrame) -> list[str]:
        if X is self._cached_batch:
            return self._cached_examples
        values_by_format = {}
        for name, column in X.items():
            if column.dtype.kind == "M":
                hours = column.to_numpy("M8[h]").astype(int)
                values_by_format[f"{name}_hour=%d"] = hours % 24
                values_by_format[f"{name}_day=%d"] = hours // 24 % 7
            elif column.dtype.kind in "fi":
                values_by_format[f"{name}:%.5g"] = np.log1p(column.to_numpy())
            else:
                values_by_format[f"{name}=%s"] = column
        template = " ".join(["|", *values_by_format])
        rows = zip(*(values.tolist() for values in values_by_format.values()), strict=True)
        self._cached_batch = X
        self._cached_examples = [template % row for row in rows]
        return self._cached_examples


class NaiveBayesBaseline:
    """River's bag of words and multinomial naive Bayes, on the column `text`."""

    def __init__(self) -> None:
        self.vectoriser = feature_extraction.BagOfWords()
        self.classifier = naive_bayes.MultinomialNB()

    def learn_many(self, X: pd.DataFrame, y: pd.Series) -> None:
        self.classifier.learn_many(self.vectoriser.transform_many(X["text"]), y)

    def predict_many(self, X: pd.DataFrame) -> pd.Series:
        return self.classifier.predict_many(self.vectoriser.transform_many(X["text"]))

    def learn_one(self, x: dict[str, str], y: int) -> None:
        self.classifier.learn_one(self.vectoriser.transform_one(x["text"]), y)

    def predict_one(self, x: dict[str, str]) -> Any:
        return self.classifier.predict_one(self.vectoriser.transform_one(x["text"]))


def create_default_model() -> LiquidClassifier:
    return LiquidClassifier(seed=0)


def create_fast_model() -> LiquidClassifier:
    return LiquidClassifier(preset="fast", seed=0)


def time_deep_river(data: BenchmarkData) -> dict[str, Throughput]:
    python = baselines.ensure_virtualenv("deep-river", "pytest")  # deep-river imports pytest
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, *(array for arrays in data for array in arrays))
        output = subprocess.check_output([python, "-m", "benchmarks.deep_river_baseline", file.name])
    return {workload: Throughput(*values) for workload, values in json.loads(output).items()}


def summarize_rounds(
    workload: str, baseline_name: str, target_ratio: float, rounds: list[tuple[Throughput, Throughput]]
) -> BenchmarkResult:
    """Compare the median throughputs. Each round is a pair of (baseline, liquid_stream)."""
    baseline = statistics.median_low(baseline for baseline, _ in rounds)
    measured = statistics.median_low(measured for _, measured in rounds)
    return BenchmarkResult(
        workload,
        baseline_name,
        "rows/s",
        baseline.rows_per_second,
        measured.rows_per_second,
        target_ratio,
        baseline.accuracy,
        measured.accuracy,
    )


class SpeedBenchmarks:
    """Has a method `benchmark_<case>` for each of `CASES`, which yields that case's rows of the results table."""

    def __init__(self, mnist_directory: Path, streams_directory: Path) -> None:
        self._mnist_directory = mnist_directory
        self._streams_directory = streams_directory

    def _load_stream(self, name: str, shuffle: bool = False) -> tuple[pd.DataFrame, np.ndarray]:
        frame = pd.read_parquet(self._streams_directory / f"{name}.parquet")
        if shuffle:
            frame = frame.sample(frac=1, random_state=0, ignore_index=True)
        return frame.drop(columns=["label", "part"], errors="ignore"), pd.factorize(frame["label"], sort=True)[0]

    def benchmark_numbers(self) -> Iterator[BenchmarkResult]:
        scenario = split_mnist(self._mnist_directory, normalise=True)
        X_train = np.concatenate([context.X for context in scenario.train])
        y_train = np.concatenate([context.y for context in scenario.train])
        test = scenario.mixed_test(0)
        X, y = self._load_stream("elec")
        X = X[:NARROW_ROW_COUNT]
        y = y[:NARROW_ROW_COUNT]
        data = BenchmarkData((X_train, y_train), (test.X.to_numpy(), np.asarray(test.y)), (X.to_numpy(float), y))

        timers: dict[str, Callable[[], dict[str, Throughput]]] = {
            "default": lambda: (
                time_wide_stream(create_default_model(), data) | time_narrow_stream(create_default_model, data)
            ),
            "paper": lambda: time_wide_stream(LiquidClassifier.from_paper(StudentExpert(), range(10), seed=0), data),
            "scikit-learn MLP": lambda: time_wide_stream(ScikitLearnBaseline(), data),
            # The forest has no batch methods, so its row-by-row throughput is used for both narrow workloads.
            "River's forest": lambda: dict.fromkeys(
                ["many", "one"], time_prequential_rows(forest.ARFClassifier(seed=0), X, y)
            ),
            "Vowpal Wabbit": lambda: (
                time_wide_stream(VowpalWabbitBaseline(10), data)
                | time_narrow_stream(lambda: VowpalWabbitBaseline(2), data)
            ),
            "deep-river": lambda: time_deep_river(data),
        }
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUND_COUNT)]
        for title, model_name, workload, target_ratios in (
            ("learn_many, 784 features, Student-Expert", "paper", "learn", {"scikit-learn MLP": 6}),
            ("learn_many, 784 features", "default", "learn", {"scikit-learn MLP": 5}),
            ("predict_many, 784 features", "default", "predict", {"scikit-learn MLP": 7}),
            ("elec, batches of 32", "default", "many", {"River's forest": 6}),
            ("elec, row by row", "default", "one", {"River's forest": 3, "Vowpal Wabbit": 1}),
        ):
            for baseline_name in dict.fromkeys([*target_ratios, "Vowpal Wabbit", "deep-river"]):
                pairs = [(timings[baseline_name][workload], timings[model_name][workload]) for timings in rounds]
                yield summarize_rounds(title, baseline_name, target_ratios.get(baseline_name, 2), pairs)

    def benchmark_events(self) -> Iterator[BenchmarkResult]:
        X, y = self._load_stream("flights")
        rounds = []
        for _ in range(ROUND_COUNT):
            baseline = time_prequential_batches(VowpalWabbitEventBaseline(2), X, y)
            rounds.append((baseline, time_prequential_batches(create_default_model(), X, y)))
        yield summarize_rounds("flights, batches of 32", "Vowpal Wabbit", 2, rounds)

    def benchmark_fast(self) -> Iterator[BenchmarkResult]:
        for workload, name, row_count, timer, baseline_class, target_ratio in (
            ("elec, row by row", "elec", NARROW_ROW_COUNT, time_prequential_rows, VowpalWabbitBaseline, 2),
            ("flights, batches of 32", "flights", None, time_prequential_batches, VowpalWabbitEventBaseline, 3),
        ):
            X, y = (values[:row_count] for values in self._load_stream(name))
            rounds = [(timer(baseline_class(2), X, y), timer(create_fast_model(), X, y)) for _ in range(ROUND_COUNT)]
            yield summarize_rounds(f"{workload}, fast preset", "Vowpal Wabbit", target_ratio, rounds)

    def benchmark_classes(self) -> Iterator[BenchmarkResult]:
        X, y = self._load_stream("letters")
        probabilities, seconds = baselines.run_moa(X, y, "forest")  # run once, because it is by far the slowest
        is_correct = probabilities.argmax(axis=1) == y
        baseline = Throughput(len(y) / seconds, float(np.mean(is_correct[baselines.BATCH_SIZE :])))
        rounds = [(baseline, time_prequential_batches(create_default_model(), X, y)) for _ in range(ROUND_COUNT)]
        yield summarize_rounds("letters, batches of 32", "MOA's forest", 20, rounds)

    def benchmark_text(self) -> Iterator[BenchmarkResult]:
        """Time River in batches and row by row, and use the faster as the baseline."""
        X, y = self._load_stream("banking77", shuffle=True)
        rounds = []
        for _ in range(ROUND_COUNT):
            baseline = max(
                time_prequential_batches(NaiveBayesBaseline(), X, y), time_prequential_rows(NaiveBayesBaseline(), X, y)
            )
            rounds.append((baseline, time_prequential_batches(create_default_model(), X, y)))
        yield summarize_rounds("banking77 as raw text, batches of 32", "River's naive Bayes", 2, rounds)

    def benchmark_vectors(self) -> Iterator[BenchmarkResult]:
        """Time twenty classes of synthetic embeddings, in a column of arrays as pandas reads it from Parquet."""
        rng = np.random.default_rng(0)
        y = rng.integers(20, size=NARROW_ROW_COUNT)
        embeddings = (rng.normal(0, 0.2, (20, 384))[y] + rng.normal(size=(len(y), 384))).astype(np.float32)
        X_scalars = pd.DataFrame(embeddings).add_prefix("x")
        X_vectors = pd.DataFrame({"embedding": list(embeddings)})
        rounds = []
        for _ in range(ROUND_COUNT):
            baseline = time_prequential_batches(create_default_model(), X_scalars, y)
            rounds.append((baseline, time_prequential_batches(create_default_model(), X_vectors, y)))
        yield summarize_rounds("a list column of 384 floats, batches of 32", "our 384 columns", 1, rounds)

    def benchmark_start(self) -> Iterator[BenchmarkResult]:
        """Time a new process that learns and predicts one row, with an empty kernel cache and then with a full one."""
        script = (
            "import liquid_stream as l; m = l.LiquidClassifier(); m.learn_one(x := {0: 1, 1: 2}, 0); m.predict_one(x)"
        )
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            for workload in "The first prediction after installing", "The first prediction of a later process":
                start_time = time.perf_counter()
                subprocess.run([sys.executable, "-c", script], env=environment, check=True)
                seconds = time.perf_counter() - start_time
                yield BenchmarkResult(workload, "the limit", "s", 10.5, seconds, 1, lower_is_better=True)

    def benchmark_service(self) -> Iterator[BenchmarkResult]:
        return service_speed.run_service_benchmarks(self._mnist_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in "--mnist", "--streams":
        parser.add_argument(option, type=Path, required=True, metavar="DIR")
    parser.add_argument("cases", nargs="*", default=CASES)
    args = parser.parse_args()
    warm_up()
    benchmarks = SpeedBenchmarks(args.mnist, args.streams)
    print(f"{'workload':49}{'baseline':22}{'baseline':>9}{'measured':>9}")
    for case in args.cases:
        for result in getattr(benchmarks, f"benchmark_{case}")():
            print(result, flush=True)


if __name__ == "__main__":
    main()
