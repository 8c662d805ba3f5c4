"""Compare the CPU time of `learn_by_key` on a local Spark with a plain loop's, on the same JSON events.

    python -m benchmarks.spark [--keys 20] [--rows-per-key 3000] [--batches 4]

Both learn the same steps. They read Parquet files with the columns of Spark's Kafka source, one file per micro-batch,
so no broker is measured. Spark's time includes the JVM and all Python workers, and its models are checkpointed and
published.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from liquid_service.published.directory import ModelDirectory
from liquid_service.spark import SparkSettings, learn_by_key
from liquid_service.training.keyed_updater import MAX_STEP_ROWS, MIN_STEP_ROWS, STEP_FRACTION
from liquid_stream import KeyedClassifier, LiquidClassifier

FEATURE_COUNT = 10
STATE_PARTITION_COUNT = 2
RUNTIME_OPTIONS = {
    "spark.driver.defaultJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.executorEnv.GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=134217728",
}
"""Those of `scripts/spark start`."""


def write_micro_batch(path: Path, batch_index: int, key_count: int, rows_per_key: int) -> None:
    """Write labelled events. Each key has its own linear rule, with noise."""
    row_count = key_count * rows_per_key
    weights = np.random.default_rng(0).normal(size=(key_count, FEATURE_COUNT))
    rng = np.random.default_rng([1, batch_index])
    keys = rng.permutation(row_count) % key_count
    X = rng.normal(size=(row_count, FEATURE_COUNT)).round(4)
    y = (X * weights[keys]).sum(axis=1) + rng.normal(size=row_count) > 0
    names = [f"x{index}" for index in range(FEATURE_COUNT)]
    values = [
        json.dumps({"tenant": f"tenant-{key}", "label": label, **dict(zip(names, row, strict=True))}).encode()
        for key, row, label in zip(keys.tolist(), X.tolist(), y.tolist(), strict=True)
    ]
    columns = {
        "topic": ["events"] * row_count,
        "partition": np.zeros(row_count, np.int32),
        "offset": np.arange(row_count) + batch_index * row_count,
        "timestamp": pa.array(np.zeros(row_count, np.int64), pa.timestamp("us", "UTC")),
        "key": pa.nulls(row_count, pa.binary()),
        "value": values,
    }
    pq.write_table(pa.table(columns), path)


def run_plain_loop(paths: list[Path]) -> tuple[list[float], KeyedClassifier]:
    """Return the CPU seconds of each file, and the model. It is neither saved nor published."""
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant", thread_count=1)
    learned_counts: dict[str, int] = defaultdict(int)
    partial_steps: dict[str, list[dict]] = defaultdict(list)
    cpu_seconds = []
    for path in paths:
        start_time = time.process_time()
        for value in pq.read_table(path, columns=["value"])["value"].to_pylist():
            event = json.loads(value)
            key = event["tenant"]
            step = partial_steps[key]
            step.append(event)
            if len(step) >= min(max(STEP_FRACTION * learned_counts[key], MIN_STEP_ROWS), MAX_STEP_ROWS):
                labels = [row.pop("label") for row in step]
                model.learn_many(step, labels)
                learned_counts[key] += len(step)
                step.clear()
        cpu_seconds.append(time.process_time() - start_time)
    return cpu_seconds, model


def measure_process_tree() -> float:
    """Return the CPU seconds of this process and its descendants."""
    process = psutil.Process()
    times = [member.cpu_times() for member in (process, *process.children(recursive=True))]
    return sum(entry.user + entry.system + entry.children_user + entry.children_system for entry in times)


def run_spark(paths: list[Path], directory: Path) -> list[float]:
    """Return the CPU seconds of each micro-batch. The first includes starting Spark."""
    input_directory = directory / "input"
    input_directory.mkdir()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    cumulative_seconds = [measure_process_tree()]
    options = {
        **RUNTIME_OPTIONS,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": STATE_PARTITION_COUNT,
        "spark.sql.streaming.pollingDelay": "1s",
    }
    with SparkSession.builder.master("local[1]").config(map=options).getOrCreate() as spark:
        schema = "topic string, partition int, offset long, timestamp timestamp, key binary, value binary"
        records = spark.readStream.schema(schema).parquet(str(input_directory))
        settings = SparkSettings(key_field="tenant", label_field="label", publish_to=str(directory / "models"))
        writer = learn_by_key(records, settings).writeStream.format("noop")
        query = writer.option("checkpointLocation", str(directory / "checkpoint")).start()
        for path in paths:
            (input_directory / path.name).hardlink_to(path)
            query.processAllAvailable()
            cumulative_seconds.append(measure_process_tree())
        query.stop()
    return np.diff(cumulative_seconds).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, default=20)
    parser.add_argument("--rows-per-key", type=int, default=3000, help="in each micro-batch")
    parser.add_argument("--batches", type=int, default=4, help="at least 2")
    args = parser.parse_args()
    if args.batches < 2:
        parser.error(f"--batches must be at least 2, not {args.batches}")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = [directory / f"{index}.parquet" for index in range(args.batches)]
        for index, path in enumerate(paths):
            write_micro_batch(path, index, args.keys, args.rows_per_key)
        loop_seconds, model = run_plain_loop(paths)
        spark_seconds = run_spark(paths, directory)
        model_directory = ModelDirectory(str(directory / "models"))
        published_models = [model_directory.read_model(digest) for digest in model_directory.list_versions()]
    identical_count = sum(data == model.export_key(key) for key, _, data in published_models)
    model_bytes = np.mean([len(data) for _, _, data in published_models])
    print(f"{identical_count} of {args.keys} models are identical, with a mean size of {model_bytes / 1e6:.2f} MB")
    print(f"{'CPU seconds':28}{'loop':>8}{'Spark':>8}{'ratio':>8}   target: at most 2")
    parts = {f"micro-batch {index + 1}": slice(index, index + 1) for index in range(args.batches)}
    parts |= {"all but the first": slice(1, None), "all, with Spark's startup": slice(None)}
    for name, part in parts.items():
        loop_total = sum(loop_seconds[part])
        spark_total = sum(spark_seconds[part])
        print(f"{name:28}{loop_total:8.1f}{spark_total:8.1f}{spark_total / loop_total:8.2f}")


if __name__ == "__main__":
    main()
