"""Memory, snapshot time and load time of the label join as it fills.

python -m benchmarks.label_join [ROW_COUNT]   by default ten million
"""

import sys
import tempfile
import time
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import numpy as np

from liquid_service.state.trainer_state import TrainerState
from tests.service.processor_harness import ProcessorHarness

EVENTS_PER_RECORD = 1000
FRAUD_RATE = 0.02


def send_payments(harness: ProcessorHarness, start: int, stop: int) -> None:
    """Send unlabelled events, and after each record the chargebacks of some random earlier rows."""
    rng = np.random.default_rng(start)
    for first_index in range(start, stop, EVENTS_PER_RECORD):
        amounts = rng.lognormal(4, 1, EVENTS_PER_RECORD).round(2).tolist()
        cards = rng.integers(10**6, size=EVENTS_PER_RECORD).tolist()
        events = [
            {"id": f"payment-{index}", "amount": amount, "card": card, "shop": f"s{card % 997}", "channel": "web"}
            for index, (amount, card) in enumerate(zip(amounts, cards, strict=True), first_index)
        ]
        fraud_indices = rng.integers(first_index + EVENTS_PER_RECORD, size=round(FRAUD_RATE * EVENTS_PER_RECORD))
        labels = [{"id": f"payment-{index}", "label": True} for index in fraud_indices]
        seconds = first_index / EVENTS_PER_RECORD
        harness.send_records([("events", events, seconds), ("labels", labels, seconds)])


def measure_snapshot(harness: ProcessorHarness, row_count: int) -> tuple[float, int]:
    """Return the median duration in seconds and the size in bytes of snapshots that are 10,000 events apart."""
    durations = []
    for start in range(row_count - 50_000, row_count, 10_000):
        send_payments(harness, start, start + 10_000)
        start_time = time.perf_counter()
        size = len(harness.state.create_snapshot(1).data)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations)), size


def benchmark_label_join(max_row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        harness = ProcessorHarness(Path(directory), default_label=False, label_after="7d", predictions_topic=None)
        rng = np.random.default_rng(0)
        amounts = rng.lognormal(4, 1, 20_000)
        harness.state.model.classifier.learn_many([{"amount": amount} for amount in amounts], amounts > 400)
        print("| Rows in the join | Peak memory | Disk | Snapshot | Its size | Events a second |")
        print("| ---: " * 6 + "|")
        sent_count = 0
        for row_count in max_row_count // 100, max_row_count // 10, max_row_count:
            start_time = time.perf_counter()
            send_payments(harness, sent_count, row_count - 50_000)
            seconds, size = measure_snapshot(harness, row_count)
            rate = (row_count - sent_count) / (time.perf_counter() - start_time)
            sent_count = row_count
            counts = harness.state.counts
            assert counts["waiting"] + counts["labelled"] == row_count
            memory_mb = getrusage(RUSAGE_SELF).ru_maxrss / 1000
            disk_mb = sum(file.stat().st_size for file in Path(directory).iterdir()) / 1e6
            print(f"| {row_count:,} | {memory_mb:.0f} MB | {disk_mb:.0f} MB | {1000 * seconds:.0f} ms ", end="")
            print(f"| {size / 1e6:.2f} MB | {rate:,.0f} |", flush=True)
        data = harness.state.create_snapshot(1).data
        start_time = time.perf_counter()
        assert TrainerState.from_bytes(data, harness.settings).open_join(harness.blob_store)
        print(f"Loading the last snapshot and its rows took {time.perf_counter() - start_time:.1f} s.")


if __name__ == "__main__":
    benchmark_label_join(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
