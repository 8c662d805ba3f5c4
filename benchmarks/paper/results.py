"""The results of finished experiments, stored on disk so that the comparison can resume."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.paper.plan import Experiment, MethodConfig, StreamConfig


class ResultStore:
    """A JSON file with one experiment's result per line, keyed by `stream/method/seed`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: dict[str, dict[str, Any]] = json.loads(path.read_text()) if path.exists() else {}

    def add_result(self, experiment: Experiment, result: dict[str, Any]) -> None:
        self.runs[experiment.name] = result
        self._write_file()

    def remove_matching(self, pattern: str) -> None:
        self.runs = {name: result for name, result in self.runs.items() if not fnmatchcase(name, pattern)}
        self._write_file()

    def get_values(self, stream: StreamConfig, method: MethodConfig, field: str = "accuracy") -> np.ndarray:
        """Return `field` of the method's finished experiments, with one row per seed."""
        names = (Experiment(stream, method, seed).name for seed in range(method.seed_count))
        return np.array([self.runs[name][field] for name in names if name in self.runs])

    def _write_file(self) -> None:
        lines = (
            f"{json.dumps(name)}:{json.dumps(self.runs[name], separators=(',', ':'))}" for name in sorted(self.runs)
        )
        temporary_path = self.path.with_suffix(".tmp")
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        temporary_path.replace(self.path)
