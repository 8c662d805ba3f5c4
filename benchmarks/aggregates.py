"""Speed, memory and accuracy of the window aggregates.

python -m benchmarks.aggregates speed                  against River's Agg and TargetAgg with TimeRolling
python -m benchmarks.aggregates memory [ENTITY_COUNT]  by default ten million
python -m benchmarks.aggregates service [FILE]         PR AUC through a real broker, with chargebacks after 7 days

FILE is a Parquet file with the columns of `generate_card_payments`, in time order.
"""

import datetime as dt
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy as np
import pandas as pd
from river import feature_extraction, stats, utils
from sklearn.metrics import average_precision_score

from liquid_service.log.blob_store import BlobStore
from liquid_service.state.aggregate_store import AggregateStore, SavedAggregates
from liquid_stream import WindowAggregates
from liquid_stream.datasets import generate_card_payments
from tests.service.bulk_clients import consume_json_values, produce_json_records
from tests.service.harness import KafkaBroker, ServiceProcess, run_server
from tests.service.payments import get_fraud_probability

ENTITIES = ["card_id", "merchant_id"]
WINDOWS = [dt.timedelta(hours=1), dt.timedelta(days=1), dt.timedelta(days=7), dt.timedelta(days=30)]
DAY_SECONDS = 86_400
LABEL_DELAY_SECONDS = 7 * DAY_SECONDS
FIRST_SCORED_DAY = 45
EVENTS_PER_SNAPSHOT = 20_000
SNAPSHOT_COUNT = 20


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def run_river(rows: list[dict], labels: list[bool]) -> None:
    """Compute the sums that `WindowAggregates` stores. River is not charged for the ratios that derive from them."""
    event_steps = []
    label_steps = []
    for entity in ENTITIES:
        for window in WINDOWS:
            event_steps += [
                feature_extraction.Agg("one", entity, utils.TimeRolling(stats.Sum, window)),
                feature_extraction.Agg("amount", entity, utils.TimeRolling(stats.Mean, window)),
            ]
            label_steps += [
                feature_extraction.TargetAgg(entity, utils.TimeRolling(stats.Sum, window)),
                feature_extraction.TargetAgg(entity, utils.TimeRolling(stats.Mean, window)),
            ]
    for row, label in zip(rows, labels, strict=True):
        for step in event_steps:
            step.transform_one(row)
            step.learn_one(row, t=row["created_at"])
        for step in label_steps:
            step.transform_one(row)
            step.learn_one(row, label, t=row["created_at"])


def run_batches(batches: list[tuple[pd.DataFrame, pd.Series]]) -> None:
    aggregates = WindowAggregates(ENTITIES, "created_at", WINDOWS)
    for X, y in batches:
        aggregates.add_events(X)
        aggregates.add_labels(X, y)


def run_single_rows(rows: list[dict], labels: list[bool]) -> None:
    aggregates = WindowAggregates(ENTITIES, "created_at", WINDOWS, numbers=["amount"])
    for row, label in zip(rows, labels, strict=True):
        aggregates.transform_one(row)
        aggregates.learn_one(row, label)


def benchmark_speed() -> None:
    payments = generate_card_payments()
    X = payments[["created_at", *ENTITIES, "amount"]]
    y = payments["is_fraud"]
    rows = [row | {"created_at": row["created_at"].to_pydatetime(), "one": 1} for row in X.to_dict("records")]
    run_batches([(X[:10], y[:10])])  # loads the kernels
    river_seconds = measure_cpu_seconds(lambda: run_river(rows, y.tolist()))
    seconds_by_name = {
        "River": river_seconds,
        "One row": measure_cpu_seconds(lambda: run_single_rows(rows, y.tolist())),
    }
    for size in 256, 1024, 8192:
        batches = [(X[start : start + size], y[start : start + size]) for start in range(0, len(X), size)]
        durations = [measure_cpu_seconds(lambda batches=batches: run_batches(batches)) for _ in range(3)]
        seconds_by_name[f"Batches of {size:,}"] = float(np.median(durations))
    print("| Method | CPU µs per event | Speedup |\n| --- | ---: | ---: |")
    for name, seconds in seconds_by_name.items():
        print(f"| {name} | {1e6 * seconds / len(X):.1f} | {river_seconds / seconds:.1f} |")


def get_peak_memory_mb() -> float:
    return getrusage(RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def count_snapshot_bytes(saved: SavedAggregates, previous_digests: set[str], blobs: BlobStore) -> int:
    new_digests = {segment.digest for segment in saved.segments} - previous_digests
    list_bytes = sum(len(str(segment.version)) + len(segment.digest) for segment in saved.segments)
    return len(saved.tail) + list_bytes + sum(len(blobs.read_blob(digest)) for digest in new_digests)


def benchmark_memory(entity_count: int) -> None:
    rng = np.random.default_rng(0)
    aggregates = WindowAggregates("card", "time", max_entities=entity_count)

    def add_payments(cards: np.ndarray, start_time: float) -> None:
        times = start_time + np.sort(rng.uniform(0, 60, len(cards)))
        X = pd.DataFrame({"card": cards, "time": times, "amount": rng.lognormal(4, 1, len(cards))})
        aggregates.learn_many(X, rng.random(len(cards)) < 0.01)

    add_payments(np.arange(1000), 0)
    baseline_mb = get_peak_memory_mb()
    for start in range(0, entity_count, 50_000):
        add_payments(np.arange(start, min(start + 50_000, entity_count)), start / 10)
    assert aggregates.entity_count == entity_count
    print(f"{entity_count:,} entities raise the peak memory by {get_peak_memory_mb() - baseline_mb:,.0f} MB.")

    with tempfile.TemporaryDirectory() as directory:
        blobs = BlobStore(Path(directory))
        store = AggregateStore(aggregates)
        saved = store.export_state(blobs)
        print(f"All their records take {count_snapshot_bytes(saved, set(), blobs) / 1e6:,.0f} MB in the blob store.")
        sizes = []
        durations = []
        for index in range(SNAPSHOT_COUNT):
            add_payments(rng.integers(entity_count, size=EVENTS_PER_SNAPSHOT), entity_count / 10 + 60 * index)
            previous_digests = {segment.digest for segment in saved.segments}
            start_time = time.process_time()
            saved = store.export_state(blobs)
            durations.append(time.process_time() - start_time)
            sizes.append(count_snapshot_bytes(saved, previous_digests, blobs))
        print(
            f"A snapshot after {EVENTS_PER_SNAPSHOT:,} events writes {np.mean(sizes) / 1e6:.1f} MB, "
            f"in {1000 * np.mean(durations):.0f} ms of CPU time."
        )
        load_seconds = measure_cpu_seconds(lambda: AggregateStore.load_for_training(saved, blobs))
        print(f"Loading the last snapshot takes {load_seconds:.1f} s of CPU time.")


def benchmark_service(payments: pd.DataFrame) -> None:
    seconds = (payments["created_at"] - pd.Timestamp(0)).dt.total_seconds()
    events = payments.drop(columns="is_fraud").astype({"created_at": str}).to_dict("records")
    records = [("payments", event, timestamp, 0) for event, timestamp in zip(events, seconds, strict=True)]
    for index in np.flatnonzero(payments["is_fraud"]):
        chargeback = {"payment_id": events[index]["payment_id"], "is_fraud": True}
        records.append(("chargebacks", chargeback, seconds[index] + LABEL_DELAY_SECONDS - 60, 0))
    with tempfile.TemporaryDirectory() as directory, run_server(KafkaBroker(Path(directory) / "kafka")) as broker:
        with broker.open_admin_client() as admin:
            for topic in "payments", "chargebacks":
                broker.cluster.ensure_topic(admin, topic, 1, retention_ms=-1)
        produce_json_records(broker, records)
        service = ServiceProcess(
            Path(directory) / "service",
            kafka=broker.address,
            topic="payments",
            id_field="payment_id",
            label_topic="chargebacks",
            label_field="is_fraud",
            default_label="false",
            label_after=LABEL_DELAY_SECONDS,
            time_field="created_at",
            entities=",".join(ENTITIES),
            predictions_topic="scores",
            publish_backlog=True,
        )
        try:
            service.start()
            while sum(service.get_status()["offsets"].values()) < len(records):
                time.sleep(2)
            assert service.stop() == 0
        finally:
            service.kill()
        predictions = consume_json_values(broker, "scores")
    scores_by_id = {row["id"]: get_fraud_probability(row["labels"], row["probabilities"]) for row in predictions}
    scored = payments[seconds >= (seconds[0] // DAY_SECONDS + FIRST_SCORED_DAY) * DAY_SECONDS]
    pr_auc = average_precision_score(scored["is_fraud"], scored["payment_id"].astype(str).map(scores_by_id))
    print(f"PR AUC of the {len(scored):,} served predictions from day {FIRST_SCORED_DAY} on: {100 * pr_auc:.1f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed"]:
            benchmark_speed()
        case ["memory", *arguments]:
            benchmark_memory(int(arguments[0]) if arguments else 10_000_000)
        case ["service", *arguments]:
            benchmark_service(pd.read_parquet(arguments[0]) if arguments else generate_card_payments(150))
        case _:
            sys.exit(__doc__)
