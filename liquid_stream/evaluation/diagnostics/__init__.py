"""Find what would make the scores on a file misleading: the order of its rows, a leak, or a numeric target."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from liquid_stream.datasets import FileError, FileStream
from liquid_stream.evaluation.diagnostics.label_order import LabelOrder, OrderDetector
from liquid_stream.evaluation.diagnostics.leakage import Leak, find_leaks
from liquid_stream.evaluation.diagnostics.numeric_target import is_numeric_target
from liquid_stream.evaluation.diagnostics.sampling import StratifiedReservoir
from liquid_stream.evaluation.entity_detector import find_time_columns

SAMPLE_CELLS = 2**21
MIN_SAMPLE_ROWS = 200
MAX_SAMPLE_ROWS = 10_000
MIN_SAMPLE_ROWS_PER_CLASS = 20
MAX_TEXT_LENGTH = 2_000


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose_file`. `monotonic_columns` are the columns that only increase or only decrease."""

    order: LabelOrder
    leaks: list[Leak]
    monotonic_columns: Collection[str]

    def select_leaks(self, is_shuffled: bool) -> list[Leak]:
        """Return the leaks that a model can use. In file order, a monotonic column's values are never seen again."""
        return [leak for leak in self.leaks if is_shuffled or leak.column not in self.monotonic_columns]


def diagnose_file(
    stream: FileStream, seed: int = 0, progress: Callable[[int], object] = lambda row_count: None
) -> Diagnosis:
    """Examine a labelled file in one pass and in bounded memory. Vector and encoded columns are not read.

    Raises FileError if the label is a quantity, unless a kind was declared for its column.
    """
    kinds = {name: kind for name, kind in stream.columns.items() if kind != "vector"}
    classes = pd.Index(sorted(stream.classes))
    sample_size = int(np.clip(SAMPLE_CELLS // max(len(kinds), 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
    reservoir = StratifiedReservoir(max(MIN_SAMPLE_ROWS_PER_CLASS, sample_size // len(classes)), seed)
    order_detector = OrderDetector(list(kinds), find_time_columns(kinds), len(stream), len(classes))
    for X, y in stream.batches(sample_size, columns=kinds):
        scalars = pd.DataFrame({name: _convert_to_scalars(X[name], kind) for name, kind in kinds.items()}, y.index)
        class_indices = classes.get_indexer(y)
        order_detector.add_rows(scalars, class_indices)
        reservoir.add_rows(scalars, class_indices)
        progress(order_detector.row_count)

    sample, class_indices = reservoir.get_sample()
    is_declared = stream.declared_kinds.get(str(stream.label)) in ("category", "exact")
    if not is_declared and is_numeric_target(classes, order_detector.class_counts, sample, class_indices):
        raise FileError(
            f"The target is numeric: column {stream.label!r} of {stream.path} has {len(classes):,} values from "
            f"{classes[0]:g} to {classes[-1]:g}, and the model predicts classes, not quantities. Group the values "
            f"into a few classes or, if they are class codes, pass --columns {f'{stream.label}=category'!r}"
        )
    return Diagnosis(
        order_detector.classify_order(), find_leaks(sample, class_indices), order_detector.find_monotonic_columns()
    )


def _convert_to_scalars(values: pd.Series, kind: str | None) -> pd.Series:
    """Convert numbers and dates to floats, and all other values to strings of at most `MAX_TEXT_LENGTH` characters."""
    if kind == "date":
        return (values - pd.Timestamp(0, unit="s")).dt.total_seconds()
    if kind in ("number", "clock"):
        return values.astype(float)
    if values.dtype == object:
        values = values.map(str, na_action="ignore")
    return values.astype("str").str.slice(stop=MAX_TEXT_LENGTH)
