"""Profile a sample of the unlabelled rows, to detect a shifted or missing column before any label arrives."""

from collections import Counter, deque
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from liquid_service.monitoring.reports import PredictionReport
from liquid_stream import InputError, LiquidClassifier, Rows, Shift
from liquid_stream.explanations import FeatureProfile
from liquid_stream.explanations.context_tracker import MIN_COMPARISON_ROWS
from liquid_stream.explanations.shift_detection import (
    EXPECTED_PRESENCE_RATE,
    MIN_EFFECT_SIZE,
    MORE_OFTEN_MISSING,
    Proportion,
    compute_decrease,
)

MIN_SAMPLE_ROWS = 64
"""A smaller sample is not compared with the training data."""
_MAX_PENDING_REPORTS = 16
_BLOCK_ROWS = 256
"""The sample is the last complete block of at least this many rows, and the rows after it."""


class InputComparison(NamedTuple):
    """The columns in which a sample of `row_count` unlabelled rows differs from the training data.

    Missing columns come first, and then the others by descending effect size.
    """

    row_count: int
    shifts: list[Shift]


class _Sample(NamedTuple):
    """Rows of a single model are in `profile`. For those of a model per key, only the missing values are counted."""

    profile: FeatureProfile
    keyed_row_count: int
    keyed_missing_counts: Counter[Hashable]

    @classmethod
    def from_profile(cls, profile: FeatureProfile | None = None) -> _Sample:
        return cls(profile or FeatureProfile(), 0, Counter())

    @property
    def row_count(self) -> int:
        return int(self.profile.row_count) + self.keyed_row_count

    def merge_with(self, other: _Sample) -> _Sample:
        return _Sample(
            self.profile + other.profile,
            self.keyed_row_count + other.keyed_row_count,
            self.keyed_missing_counts + other.keyed_missing_counts,
        )


class InputSampler:
    """A sample of recent unlabelled rows. A request only queues its rows, for `update_sample` to read."""

    def __init__(self) -> None:
        self._pending_rows: deque[Rows] = deque(maxlen=_MAX_PENDING_REPORTS)
        self._pending_keyed_counts: deque[tuple[int, dict[Hashable, int]]] = deque(maxlen=_BLOCK_ROWS)
        self._blocks = _Sample.from_profile(), _Sample.from_profile()
        self._rows_learned = 0

    def add_report(self, report: PredictionReport) -> None:
        if report.rows is not None:
            self._pending_rows.append(report.rows)
        elif report.verdict.labels:
            self._pending_keyed_counts.append((len(report.verdict.predictions), report.verdict.missing))

    def update_sample(self, model: LiquidClassifier) -> None:
        """Add the queued rows. They stay queued until `model` has learned enough rows to know its columns."""
        complete_block, block = self._blocks
        if model.rows_learned < self._rows_learned:  # after a rollback, a feature index may refer to another column
            complete_block = block = _Sample.from_profile()
        self._rows_learned = model.rows_learned
        if self._pending_rows and model.rows_learned >= MIN_COMPARISON_ROWS:
            block = block.merge_with(self._profile_pending_rows(model))
        if self._pending_keyed_counts:
            block = block.merge_with(self._sum_pending_keyed_counts())
        is_complete = block.row_count >= _BLOCK_ROWS
        self._blocks = (block, _Sample.from_profile()) if is_complete else (complete_block, block)

    def _profile_pending_rows(self, model: LiquidClassifier) -> _Sample:
        """Profile about `_BLOCK_ROWS` rows, evenly spaced over the queue, and discard the rest."""
        batches = [self._pending_rows.popleft() for _ in range(len(self._pending_rows))]
        stride = max(1, sum(map(len, batches)) // _BLOCK_ROWS)
        profile = FeatureProfile()
        for rows in batches:
            with suppress(InputError):
                sample = rows.filter_rows(np.arange(len(rows)) % stride == 0) if stride > 1 else rows
                profile += model.compute_profile(sample)
        return _Sample.from_profile(profile)

    def _sum_pending_keyed_counts(self) -> _Sample:
        total_row_count = 0
        total_missing_counts: Counter[Hashable] = Counter()
        for _ in range(len(self._pending_keyed_counts)):
            row_count, missing_counts = self._pending_keyed_counts.popleft()
            total_row_count += row_count
            total_missing_counts.update(missing_counts)
        return _Sample(FeatureProfile(), total_row_count, total_missing_counts)

    def compare_inputs(self, model: LiquidClassifier | None) -> InputComparison:
        sample = _Sample.merge_with(*self._blocks)
        if model is None or sample.row_count < MIN_SAMPLE_ROWS:
            return InputComparison(sample.row_count, [])
        shifts = _find_keyed_shifts(sample) if sample.keyed_row_count else model.shifts(sample.profile)
        shifts.sort(key=lambda shift: (shift.how != MORE_OFTEN_MISSING, -shift.size))
        return InputComparison(sample.row_count, shifts)


def _find_keyed_shifts(sample: _Sample) -> list[Shift]:
    """Compare each column's presence with `EXPECTED_PRESENCE_RATE`, the least at which a key counts it as missing."""
    row_count = sample.keyed_row_count
    missing_counts = np.array(list(sample.keyed_missing_counts.values()))
    expected_presence = Proportion(EXPECTED_PRESENCE_RATE * row_count, row_count)
    sizes = compute_decrease(expected_presence, Proportion(row_count - missing_counts, row_count))
    return [
        Shift(column, MORE_OFTEN_MISSING, round(size, 2))
        for column, size in zip(sample.keyed_missing_counts, sizes.tolist(), strict=True)
        if size > MIN_EFFECT_SIZE
    ]
