"""Measure a `KeyedClassifier`: rows a second and memory by number of keys, and two cores against one.

python -m benchmarks.keys [--key-counts 10 1000 10000]
"""

import argparse
import copy
import gc
import itertools
import math
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from liquid_stream import KeyedClassifier, LiquidClassifier
from liquid_stream.keyed import DirectoryBlobStore
from liquid_stream.keyed.manifest import read_index, write_index

FEATURE_COUNT = 16
CLASS_COUNT = 4
BATCH_ROWS = 4096
MIN_ROWS_PER_KEY = 32
"""With many keys, a batch has this many rows of each of a random subset of them."""
MIN_WARM_UP_BATCHES = 6
"""After these, each of 10 keys has all of its learners."""
MEASURED_BATCHES = 8
TARGET_ROWS_PER_SECOND = 100_000
CLASS_MEANS = np.random.default_rng(0).normal(0, 0.5, (CLASS_COUNT, FEATURE_COUNT))

type Batch = tuple[pd.DataFrame, np.ndarray]


def generate_batch(keys: Sequence[int], rng: np.random.Generator, row_count: int = BATCH_ROWS) -> Batch:
    """Return shuffled rows, which are divided equally among `keys`."""
    y = rng.integers(CLASS_COUNT, size=row_count)
    X = pd.DataFrame(CLASS_MEANS[y] + rng.normal(size=(row_count, FEATURE_COUNT))).add_prefix("x")
    return X.assign(tenant=rng.permutation(np.resize(keys, row_count))), y


def measure_seconds(learn: Callable[..., Any], batch: Batch) -> float:
    start = time.perf_counter()
    learn(*batch)
    return time.perf_counter() - start


def measure_rate(learn: Callable[..., Any], batches: list[Batch]) -> float:
    """Return the rows a second."""
    return BATCH_ROWS * len(batches) / sum(measure_seconds(learn, batch) for batch in batches)


def create_model(key_count: int, directory: str, rng: np.random.Generator) -> KeyedClassifier:
    """Return a model whose keys are on disk. They are copies of one young key, because creating each takes minutes."""
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant", spill_directory=directory, thread_count=1)
    model.learn_many(*generate_batch([0], rng, MIN_ROWS_PER_KEY))
    store = DirectoryBlobStore(directory)
    manifest = model.write_manifest(store)
    entries = dict.fromkeys(map(str, range(key_count)), read_index(manifest, store)["0"])
    model.restore_manifest(manifest | {"index": write_index(store, entries)}, store)
    return model


def count_batch_keys(key_count: int) -> int:
    return min(key_count, BATCH_ROWS // MIN_ROWS_PER_KEY)


def warm_up_model(model: KeyedClassifier, rng: np.random.Generator) -> None:
    """Learn the keys in turn, until all are in memory or the memory is full."""
    key_cycle = itertools.cycle(range(model.key_count))
    for batch_count, keys in enumerate(itertools.batched(key_cycle, count_batch_keys(model.key_count), strict=True), 1):
        previous_count = model.resident_key_count
        model.learn_many(*generate_batch(keys, rng))
        if batch_count >= MIN_WARM_UP_BATCHES and model.resident_key_count <= previous_count:
            return


def format_row(name: str, rows_per_key: int, resident_count: int, rate: float) -> str:
    """Return a row of the table, with the peak resident memory of this process, which Linux reports in KiB."""
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    core_count = math.ceil(TARGET_ROWS_PER_SECOND / rate)
    return f"| {name} | {rows_per_key:,} | {resident_count:,} | {peak_megabytes:,.0f} MB | {rate:,.0f} | {core_count} |"


def measure_single_model(rng: np.random.Generator) -> str:
    model = LiquidClassifier(seed=0, columns={"tenant": "ignore"})
    model.predict_learn_many(*generate_batch([0], rng))
    rate = measure_rate(model.predict_learn_many, [generate_batch([0], rng) for _ in range(MEASURED_BATCHES)])
    return format_row("One model", BATCH_ROWS, 1, rate)


def measure_key_count(key_count: int, rng: np.random.Generator) -> str:
    gc.collect()  # frees the previous model
    batch_key_count = count_batch_keys(key_count)
    key_subsets = [rng.choice(key_count, batch_key_count, replace=False).tolist() for _ in range(MEASURED_BATCHES)]
    with tempfile.TemporaryDirectory() as directory:
        model = create_model(key_count, directory, rng)
        warm_up_model(model, rng)
        rate = measure_rate(model.predict_learn_by_key, [generate_batch(keys, rng) for keys in key_subsets])
        return format_row(f"{key_count:,} keys", BATCH_ROWS // batch_key_count, model.resident_key_count, rate)


def measure_scaling(key_count: int, warm_up_batches: int, measured_batches: int, rng: np.random.Generator) -> str:
    """Learn the same batches with one thread and, in a copy of the model, with two. The two take turns."""
    batches = [generate_batch(range(key_count), rng) for _ in range(warm_up_batches + measured_batches)]
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant", thread_count=1)
    for batch in batches[:warm_up_batches]:
        model.learn_many(*batch)
    parallel_model = copy.deepcopy(model)
    parallel_model.mutate({"thread_count": 2})
    seconds = [
        [measure_seconds(variant.predict_learn_by_key, batch) for variant in (model, parallel_model)]
        for batch in batches[warm_up_batches:]
    ]
    rate, parallel_rate = BATCH_ROWS / np.mean(seconds, axis=0)
    return f"| {BATCH_ROWS // key_count} | {rate:,.0f} | {parallel_rate:,.0f} | {parallel_rate / rate:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--key-counts", type=int, nargs="*", default=[10, 1000, 10_000])
    options = parser.parse_args()
    rng = np.random.default_rng(1)
    print(
        "| Model | Rows per key and batch | Models in memory | Peak memory | Rows a second on one core "
        f"| Cores for {TARGET_ROWS_PER_SECOND:,} a second, estimated |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    print(measure_single_model(rng), flush=True)
    for key_count in sorted(options.key_counts):  # ascending, so that each one sets the peak memory
        print(measure_key_count(key_count, rng), flush=True)
    print("\n| Rows per key and batch | Rows a second on one core | On two cores | Ratio |")
    print("| ---: | ---: | ---: | ---: |")
    print(measure_scaling(8, warm_up_batches=5, measured_batches=MEASURED_BATCHES, rng=rng), flush=True)
    print(measure_scaling(128, warm_up_batches=1, measured_batches=5, rng=rng))  # the keys remain young


if __name__ == "__main__":
    main()
