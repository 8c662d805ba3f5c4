"""Tracking of each context's feature distribution and row spans, and of the columns that shifted at each drift."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jit.struct import JitStruct
from ..delegation import Drift
from ..numerics.arrays import pad_array
from ..parsing import names
from ..schema.block import Block
from ..schema.schema import Schema
from .feature_profile import FeatureProfile
from .shift_detection import Shift, find_common_shifts, find_shifts

MAX_DRIFT_HISTORY = 100
MAX_SPANS = 8
"""The number of completed row spans that are stored per voter."""
MAX_SHIFTS = 5
"""The number of shifted columns that are reported per drift or context."""
DRIFT_REASON_ROWS = 512
"""A drift's reason is final once this many rows have followed it."""
MAX_PROFILE_ROWS = 8192
"""A profile's counts are halved when it exceeds this many rows."""
MIN_COMPARISON_ROWS = 32
"""With fewer rows than this, the absence of shifts from a profile is inconclusive."""


class DriftReason(NamedTuple):
    """The change in the inputs at one drift.

    Attributes
    ----------
    moved
        The largest shifts, by descending effect size.
    more
        The number of further columns that shifted.
    rows
        The smaller of the row counts before and after the drift that were compared.
    """

    moved: tuple[Shift, ...]
    more: int
    rows: int

    def __str__(self) -> str:
        if self.moved:
            description = "; ".join(map(str, self.moved))
            return f"{description}; and {self.more:,} more" if self.more else description
        if self.rows >= MIN_COMPARISON_ROWS:
            return "the labels changed over the same inputs"
        return "too few rows to determine the cause"


class ContextRecord(NamedTuple):
    """A summary of one voter's context.

    Attributes
    ----------
    voter
        The voter's index.
    seen
        The latest (start, stop) row spans in which the context was active.
    classes
        The labels that the voter has learned, most frequent first.
    apart
        The largest shifts relative to the other contexts.
    """

    voter: int
    seen: tuple[tuple[int, int], ...]
    classes: tuple[Any, ...]
    apart: tuple[Shift, ...]


class ContextTracker(JitStruct):
    """Maintains a feature profile for each context, and compares the profiles before and after each drift.

    Attributes
    ----------
    voter_profiles : list of FeatureProfile
        Each voter's rows up to the last drift.
    current_profile : FeatureProfile
        The rows since the last drift.
    pre_drift_profile : FeatureProfile
        The rows between the last two drifts. Empty unless `is_reason_pending`.
    row_spans : list
        Each voter's latest completed [start, stop] row spans.
    student : int
    context_start_row : int
        The row of the last drift.
    is_reason_pending : bool
        Whether the last drift's reason is still provisional.
    counted_presence : FeatureProfile
        The schema's cumulative presence counts when they were last added to `current_profile`. That is done only at a
        drift or a decay, so it costs nothing per block. The block of a drift counts towards the earlier context.
    """

    current_profile: FeatureProfile
    is_reason_pending = False
    _saved_attributes = (
        "voter_profiles",
        "current_profile",
        "pre_drift_profile",
        "row_spans",
        "student",
        "context_start_row",
        "is_reason_pending",
        "counted_presence",
    )

    def __init__(self, n_voters: int) -> None:
        self.voter_profiles = [FeatureProfile() for _ in range(n_voters)]
        self.current_profile = FeatureProfile()
        self.pre_drift_profile = FeatureProfile()
        self.counted_presence = FeatureProfile()
        self.row_spans: list[list[list[int]]] = [[] for _ in range(n_voters)]
        self.student = 0
        self.context_start_row = 0
        self._drift_reasons: list[DriftReason] = []

    @property
    def next_update_row_count(self) -> int:
        """The row count of `current_profile` below which `update_profiles`, without a drift, only adds to it."""
        return DRIFT_REASON_ROWS if self.is_reason_pending else MAX_PROFILE_ROWS

    def update_profiles(self, block: Block, drifts: Sequence[Drift], total_row_count: int, schema: Schema) -> None:
        """Add `block`, the last of `total_row_count` rows, splitting it at the `drifts` that were detected in it."""
        self._update_presence(schema)
        for drift in drifts:
            row_indices = np.arange(block.values.shape[1])
            pre_drift_mask = row_indices < len(row_indices) - (total_row_count - drift.row)
            self.current_profile.add_block(block.select_rows(row_indices[pre_drift_mask]))
            block = block.select_rows(row_indices[~pre_drift_mask])
            self._begin_context(drift, schema)
        if self.current_profile.add_block(block) >= self.next_update_row_count:
            if self.is_reason_pending:
                self._finalize_drift_reason(schema)
            self.current_profile.decay_counts(MAX_PROFILE_ROWS)

    def _update_presence(self, schema: Schema) -> None:
        self.current_profile = self._get_current_profile(schema)
        presence = schema.columns.presence
        self.counted_presence = FeatureProfile()
        self.counted_presence.add_presence(presence.records["present_count"], presence.row_count)

    def _get_current_profile(self, schema: Schema) -> FeatureProfile:
        """Return `current_profile` with the presence counts of the rows since `_update_presence`."""
        presence = schema.columns.presence
        counted = self.counted_presence
        present_counts = presence.records["present_count"] - pad_array(counted.present_counts, len(presence.records))
        uncounted = FeatureProfile()
        uncounted.add_presence(present_counts, presence.row_count - counted.presence_row_count)
        return self.current_profile + uncounted

    def _begin_context(self, drift: Drift, schema: Schema) -> None:
        if self.is_reason_pending:
            self._finalize_drift_reason(schema)
        self.voter_profiles[self.student] += self.current_profile
        self.voter_profiles[self.student].decay_counts(MAX_PROFILE_ROWS)
        self.row_spans[self.student] = [*self.row_spans[self.student], [self.context_start_row, drift.row]][-MAX_SPANS:]
        if drift.kind == "new":
            self.voter_profiles[drift.voter] = FeatureProfile()
            self.row_spans[drift.voter] = []
        self.pre_drift_profile = self.current_profile
        self.current_profile = FeatureProfile()
        self.is_reason_pending = True
        self.student = drift.voter
        self.context_start_row = drift.row

    def _finalize_drift_reason(self, schema: Schema) -> None:
        self._drift_reasons = self.get_drift_reasons(schema)
        self.is_reason_pending = False
        self.pre_drift_profile = FeatureProfile()

    def get_drift_reasons(self, schema: Schema) -> list[DriftReason]:
        """Return the reasons for the latest MAX_DRIFT_HISTORY drifts, oldest first."""
        if not self.is_reason_pending:
            return self._drift_reasons
        shifts = find_shifts(self._get_current_profile(schema), self.pre_drift_profile, schema)
        row_count = int(min(self.current_profile.row_count, self.pre_drift_profile.row_count))
        pending_reason = DriftReason(tuple(shifts[:MAX_SHIFTS]), len(shifts[MAX_SHIFTS:]), row_count)
        return [*self._drift_reasons, pending_reason][-MAX_DRIFT_HISTORY:]

    def _get_context_profiles(self, schema: Schema) -> list[FeatureProfile]:
        """Return `voter_profiles` with the rows since the last drift added to the student's."""
        profiles = list(self.voter_profiles)
        profiles[self.student] = profiles[self.student] + self._get_current_profile(schema)
        return profiles

    def build_records(
        self, total_row_count: int, class_counts: Sequence[dict[Any, int]], schema: Schema
    ) -> list[ContextRecord]:
        """Return a record for each voter that has rows. `class_counts` holds each voter's row counts by label."""
        profiles = self._get_context_profiles(schema)
        records = []
        for voter, profile in enumerate(profiles):
            if not profile.row_count:
                continue
            spans = [(start, stop) for start, stop in self.row_spans[voter]]
            if voter == self.student:
                spans.append((self.context_start_row, total_row_count))
            classes = sorted(class_counts[voter], key=class_counts[voter].__getitem__, reverse=True)
            other_contexts = sum((other for other in profiles if other is not profile), FeatureProfile())
            shifts = find_shifts(profile, other_contexts, schema)[:MAX_SHIFTS]
            records.append(ContextRecord(voter, tuple(spans), tuple(classes), tuple(shifts)))
        return records

    def find_shifts(self, profile: FeatureProfile, schema: Schema) -> list[Shift]:
        """Return the shifts of `profile` that hold relative to every context, since it may be any mixture of them."""
        contexts = self._get_context_profiles(schema)
        candidates = self._get_current_profile(schema), *contexts, sum(contexts, FeatureProfile())
        references = [reference for reference in candidates if reference.row_count >= MIN_COMPARISON_ROWS]
        return find_common_shifts(profile, references, schema)

    def get_state(self) -> dict[str, Any]:
        reasons = []
        for reason in self._drift_reasons:
            shifts = [[names.encode_name(shift.column), shift.how, shift.size] for shift in reason.moved]
            reasons.append([shifts, reason.more, reason.rows])
        return super().get_state() | {"reasons": reasons}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._drift_reasons = []
        for encoded_shifts, omitted_count, row_count in state["reasons"]:
            shifts = tuple(Shift(names.decode_name(column), how, size) for column, how, size in encoded_shifts)
            self._drift_reasons.append(DriftReason(shifts, omitted_count, row_count))
