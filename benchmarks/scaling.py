"""How the library's time and memory scale with each dimension of a stream. Times are CPU time, except for `cuda`.

python -m benchmarks.scaling [memory ids sizes text cuda]
"""

import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import psutil
from river import feature_extraction

from benchmarks.snapshot_size import measure_megabytes
from liquid_stream import LiquidClassifier, Rows, warm_up

BASELINE_SIZES = {"feature_count": 100, "class_count": 10, "voter_count": 8, "batch_size": 128}


def measure_cost(model: LiquidClassifier, batches: list[tuple[Any, Any]]) -> str:
    """Learn and then predict all batches, and return the CPU time per row and the model's size as text."""
    row_count = sum(len(y) for _, y in batches)
    learn_start = time.process_time()
    for X, y in batches:
        model.learn_many(X, y)
    predict_start = time.process_time()
    for X, _ in batches:
        model.predict_many(X)
    predict_us = 1e6 * (time.process_time() - predict_start) / row_count
    learn_us = 1e6 * (predict_start - learn_start) / row_count
    return f"learn {learn_us:7.1f} us/row   predict {predict_us:7.1f} us/row   {measure_megabytes(model):6.1f} MB"


def generate_drifting_batches(
    feature_count: int, class_count: int, voter_count: int, batch_size: int, row_count: int = 40_960
) -> Iterator[tuple[Rows, Any]]:
    """Yield batches of Gaussian classes whose means are drawn `voter_count` times, so that every voter is used."""
    rng = np.random.default_rng(0)
    column_names = tuple(range(feature_count))
    batches_per_context = math.ceil(row_count / (voter_count * batch_size))
    for _ in range(voter_count):
        means = rng.standard_normal((class_count, feature_count), np.float32)
        for _ in range(batches_per_context):
            y = rng.integers(class_count, size=batch_size)
            yield Rows(column_names, means[y] + rng.standard_normal((batch_size, feature_count), np.float32)), y


def benchmark_sizes() -> None:
    overrides = [
        {},
        *({name: 10 * size} for name, size in BASELINE_SIZES.items()),
        {"feature_count": 10_000},
        {"class_count": 1000},
        {"batch_size": 1},
        {"batch_size": 100_000, "voter_count": 1},
    ]
    for override in overrides:
        sizes = BASELINE_SIZES | override
        model = LiquidClassifier(n_voters=sizes["voter_count"], seed=0)
        cost = measure_cost(model, list(generate_drifting_batches(**sizes)))
        title = ", ".join(f"{name}={size}" for name, size in (override or BASELINE_SIZES).items())
        print(f"{title:68}{cost}", flush=True)


def benchmark_text() -> None:
    """Learn the sparse frames of River's TF-IDF, over documents whose words are drawn uniformly."""
    for vocabulary_size, word_count in (5_000, 20), (50_000, 20), (50_000, 200):
        rng = np.random.default_rng(0)
        vectoriser = feature_extraction.TFIDF()
        batches = []
        for _ in range(80):
            word_indices = rng.integers(vocabulary_size, size=(128, word_count))
            documents = pd.Series([" ".join(f"w{i}" for i in row) for row in word_indices])
            vectoriser.learn_many(documents)
            batches.append((vectoriser.transform_many(documents), rng.integers(4, size=128)))
        model = LiquidClassifier(seed=0)
        cost = measure_cost(model, batches)
        title = f"{len(model.features)} features, {word_count} words per row"
        print(f"{title:68}{cost}", flush=True)


def benchmark_memory() -> None:
    model = LiquidClassifier(seed=0)
    report_row_counts = [10**6, 2 * 10**6, 5 * 10**6, 10**7]
    for X, y in generate_drifting_batches(20, 5, voter_count=200, batch_size=1000, row_count=report_row_counts[-1]):
        model.learn_many(X, y)
        if model.rows_learned in report_row_counts:
            report_memory(model)


def benchmark_ids() -> None:
    """Learn ten million distinct values, ten per row."""
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    for start in range(0, 10**6, 1000):
        y = rng.integers(2, size=1000)
        X = {f"id{column}": [f"{column}-{row}" for row in range(start, start + 1000)] for column in range(10)}
        model.learn_many(pd.DataFrame(X | {"amount": rng.normal(2 * y)}), y)
        if model.rows_learned in (10**5, 10**6):
            report_memory(model)


def report_memory(model: LiquidClassifier) -> None:
    process_mb = psutil.Process().memory_info().rss / 1e6
    snapshot_mb = measure_megabytes(model)
    print(f"{model.rows_learned:>10,} rows   process {process_mb:.0f} MB   snapshot {snapshot_mb:.2f} MB", flush=True)


def benchmark_cuda() -> None:
    """Compare the wall time of learning on the CPU and on a GPU."""
    warmup_batch, *batches = generate_drifting_batches(784, 10, voter_count=1, batch_size=128, row_count=12_928)
    for hidden in (64, 64), (2048, 2048):
        for device in "cpu", "cuda":
            model = LiquidClassifier(hidden=hidden, device=device, seed=0)
            model.learn_many(*warmup_batch)
            start_time = time.perf_counter()
            for X, y in batches:
                model.learn_many(X, y)
            rate = 128 * len(batches) / (time.perf_counter() - start_time)
            print(f"hidden={hidden} on {device}: {rate:,.0f} rows/s")


CASES = {
    "memory": benchmark_memory,
    "ids": benchmark_ids,
    "sizes": benchmark_sizes,
    "text": benchmark_text,
    "cuda": benchmark_cuda,
}
DEFAULT_CASES = ("memory", "sizes", "text")
"""`memory` runs first, before the other cases increase the resident size."""

if __name__ == "__main__":
    warm_up()
    for case in sys.argv[1:] or DEFAULT_CASES:
        CASES[case]()
