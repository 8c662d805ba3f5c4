"""Tables 1 and 2 in Markdown."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.paper import plan
from benchmarks.paper.published import PUBLISHED_ACCURACIES
from benchmarks.paper.results import ResultStore

END_MARKER = "<!-- end of table -->"


def write_tables(results: ResultStore, path: Path) -> None:
    """Replace each table between its two markers in the file `path`, or append it if there are no markers."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    for stream in (plan.SPLIT_MNIST, plan.ROTATED_MNIST):
        start_marker = f"<!-- table: {stream.name} -->"
        block = f"{start_marker}\n{_format_table(results, stream)}\n{END_MARKER}"
        if start_marker in text:
            text = re.sub(f"{start_marker}.*?{END_MARKER}", block, text, flags=re.DOTALL)
        else:
            text += f"\n{block}\n"
    path.write_text(text, encoding="utf-8")


def _format_table(results: ResultStore, stream: plan.StreamConfig) -> str:
    common_seeds = f"Seeds 0-{stream.reduced_seed_count - 1}"
    header = ["Method", "Paper", "Ours", "Seeds", common_seeds, *(f"C{i}" for i in range(1, 6)), "CPU s", "MB"]
    rows = [header, ["---", *["---:"] * (len(header) - 1)]]
    for method in plan.get_table_methods(stream):
        accuracies = results.get_values(stream, method)
        if not len(accuracies):
            continue
        means = accuracies.mean(axis=1)
        published = PUBLISHED_ACCURACIES[stream.name].get(method.name)
        rows.append(
            [
                method.name,
                "{:.2f} ±{:.2f}".format(*published) if published else "",
                f"**{_format_mean_and_std(means)}**",
                str(len(means)),
                f"{means[: stream.reduced_seed_count].mean():.1f}",
                *map(_format_mean_and_std, accuracies.T),
                f"{np.median(results.get_values(stream, method, 'seconds')):.1f}",
                f"{np.median(results.get_values(stream, method, 'bytes')) / 1e6:.1f}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_mean_and_std(values: Sequence[float] | np.ndarray) -> str:
    mean = f"{np.mean(values):.1f}"
    return f"{mean} ±{np.std(values, ddof=1):.1f}" if len(values) > 1 else mean
