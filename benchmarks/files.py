"""Time and peak memory of reading, evaluating and predicting a file, and a file ten times as long."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

READ_SCRIPT = "import sys, liquid_stream.datasets as d; [0 for _ in d.FileStream(sys.argv[1], 'label').batches(1024)]"
CLI_ARGUMENTS = ("-m", "liquid_service")
JOBS = ("csv", "parquet", "jsonl", "evaluate", "predict")


def write_sample_file(path: Path, row_count: int) -> None:
    """Write a date, three numbers, a string, a boolean and a label, in the format of the path's extension."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    class_indices = rng.integers(0, 3, row_count)
    table = pd.DataFrame(
        {
            "time": np.datetime64("2024-01-01T00:00:00") + 60 * np.arange(row_count),
            "price": rng.normal(1500 + 900 * class_indices, 300).round(2),
            "count": rng.integers(0, 5000, row_count),
            "ratio": rng.normal(class_indices, 0.5).round(4),
            "city": rng.choice(["Zürich", "New York", "Paris, TX"], row_count),
            "member": rng.random(row_count) < 0.5,
            "label": np.array(["low", "mid", "high"])[class_indices],
        }
    )
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True, date_format="iso")
    elif path.suffix == ".parquet":
        table.to_parquet(path, index=False)
    else:
        table.to_csv(path, index=False)


def measure_process(*arguments: str | Path) -> str:
    """Run Python with `arguments`, and return its wall time and peak resident memory as text."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"{arguments} failed with exit code {os.waitstatus_to_exitcode(wait_status)}")
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the row count of the shorter file")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()
    # A separate process writes the files, because a child inherits its parent's peak memory.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as writer:

        def ensure_file(row_count: int, extension: str = "csv") -> Path:
            path = Path(directory, f"{row_count}.{extension}")
            if not path.exists():
                writer.submit(write_sample_file, path, row_count).result()
            return path

        snapshot_path = Path(directory, "model")
        # This run also fills the kernel cache.
        measure_process(*CLI_ARGUMENTS, "evaluate", ensure_file(1000), "--save", snapshot_path)
        command_options = {"evaluate": (), "predict": ("--snapshot", snapshot_path)}
        for job in args.jobs:
            for row_count in args.rows, 10 * args.rows:
                if job in command_options:
                    measurement = measure_process(*CLI_ARGUMENTS, job, ensure_file(row_count), *command_options[job])
                else:
                    measurement = measure_process("-c", READ_SCRIPT, ensure_file(row_count, job))
                print(f"{job:10}{row_count:>11,} rows  {measurement}", flush=True)


if __name__ == "__main__":
    main()
