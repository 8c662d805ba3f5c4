"""Decide which row leaves the join buffer next.

The order in which labels arrive depends on their class, so learning in that order would bias the model and its scores.
Rows are therefore released in the order of their events.
"""

import heapq
from collections import Counter
from collections.abc import Callable

import msgspec

from liquid_service.join.activity import LabelActivity
from liquid_service.join.buffer import JoinBuffer, RowSlot
from liquid_service.join.class_quotas import MIN_BURST, ClassQuotas
from liquid_service.join.delays import LabelDelays
from liquid_service.join.label_table import LabelTable
from liquid_service.join.segment import (
    BYPASSED,
    DEFAULTED,
    DELETED,
    EARLY,
    LABELLED,
    LEARNED,
    OVERDUE,
    WAITING,
    StoredRow,
)
from liquid_service.join.settings import JoinSettings
from liquid_service.messages import Label

_UNLEARNED_STATES = WAITING, BYPASSED, LABELLED, OVERDUE


class ReleasedRow(msgspec.Struct, gc=False):
    sequence: int
    row: StoredRow
    label: Label
    weight: float | None
    observe: bool


class ReleaseScheduler:
    """Releases the rows of a `JoinBuffer` for learning. It keeps no state beyond what its arguments hold.

    1. Over capacity, the oldest row leaves at once.
    2. An overdue row is released as its class's quota allows.
    3. The next row in event order is released when it has a label, or takes the default label at `label_after`.
       Without a default label, it is bypassed once a later row is labelled and mature.

    `on_default_label` is called with each row that has just taken the default label.

    Attributes
    ----------
    now
        The watermark, in seconds.
    """

    def __init__(
        self,
        settings: JoinSettings,
        buffer: JoinBuffer,
        labels: LabelTable,
        delays: LabelDelays,
        quotas: ClassQuotas,
        activity: LabelActivity,
        outcome_counts: Counter[str],
        on_default_label: Callable[[RowSlot], None],
    ) -> None:
        self._on_default_label = on_default_label
        self._buffer = buffer
        self._labels = labels
        self._delays = delays
        self._quotas = quotas
        self._activity = activity
        self._outcome_counts = outcome_counts
        self._max_rows = settings.max_waiting_rows
        self._label_after = settings.label_after or 0.0
        self._max_age_seconds = settings.max_waiting_seconds and max(settings.max_waiting_seconds, self._label_after)
        self._default_index = None if settings.default_label is None else labels.intern_label(settings.default_label)
        self._overdue_sequences: dict[int, list[int]] = {}
        """A heap for each class index."""
        for slot in buffer.iter_slots(OVERDUE):
            self._overdue_sequences.setdefault(labels.class_indices[slot.label_index], []).append(slot.sequence)
        self.now = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether a row that arrives with its label would be released at once."""
        return self._default_index is None and not (
            self._buffer.state_counts[WAITING] or self._buffer.state_counts[LABELLED]
        )

    def add_overdue(self, slot: RowSlot) -> None:
        self._buffer.set_state(slot, OVERDUE)
        class_index = self._labels.class_indices[slot.label_index]
        heapq.heappush(self._overdue_sequences.setdefault(class_index, []), slot.sequence)

    def pop_row(self, is_model_trained: bool) -> ReleasedRow | None:
        """Return the next row to learn, if one is due. A model `is_model_trained` once it knows two classes."""
        if self._max_age_seconds:
            self._expire_rows(self.now - self._max_age_seconds)
        slot = self._evict_rows() or self._find_overdue() or self._find_in_order(is_model_trained)
        return self._release_row(slot) if slot else None

    def _release_row(self, slot: RowSlot) -> ReleasedRow:
        row = self._buffer.read_row(slot)
        state = slot.state
        if state != OVERDUE:
            self._activity.record_mature_row(has_label=state == LABELLED)
        if state == WAITING:
            assert self._default_index is not None
            slot.segment.set_label(slot.index, self._default_index, None)
            self._on_default_label(slot)
            self._quotas.count_label(self._labels.class_indices[self._default_index])
            self._outcome_counts["defaulted"] += 1
        self._outcome_counts["released"] += 1
        self._buffer.set_state(slot, DEFAULTED if state == WAITING else LEARNED)
        self._quotas.take_token(self._labels.class_indices[slot.label_index])
        label, observe = self._labels.entries[slot.label_index]
        return ReleasedRow(slot.sequence, row, label, slot.segment.get_weight(slot.index), observe)

    def _delete_row(self, slot: RowSlot, outcome: str | None) -> None:
        if slot.state == WAITING:
            self._activity.record_mature_row(has_label=False)
        self._buffer.set_state(slot, DELETED)
        if outcome:
            self._outcome_counts[outcome] += 1

    def _expire_rows(self, min_time: float) -> None:
        outcomes = {BYPASSED: "expired", EARLY: "unknown", LEARNED: None, DEFAULTED: None}
        if self._default_index is None:
            outcomes[WAITING] = "expired"
        for state, outcome in outcomes.items():
            while (slot := self._buffer.find_oldest(state)) and slot.time < min_time:
                self._delete_row(slot, outcome)

    def _evict_rows(self) -> RowSlot | None:
        """Delete the oldest entries until the buffer is within capacity, or until one can be learned instead."""
        buffer = self._buffer
        counts = buffer.state_counts
        while True:
            overflow_end = buffer.get_overflow_end()
            is_full = counts[WAITING] + counts[BYPASSED] + counts[LABELLED] + counts[OVERDUE] > self._max_rows
            if not (overflow_end or is_full or counts[EARLY] > self._max_rows):
                return None
            early_label = buffer.find_oldest(EARLY)
            slot = self._find_oldest_of(_UNLEARNED_STATES)
            if early_label and (counts[EARLY] > self._max_rows or early_label.sequence < overflow_end):
                self._delete_row(early_label, "unknown")
            elif not (slot and (is_full or slot.sequence < overflow_end)):
                buffer.drop_oldest_segment()
            elif slot.state == BYPASSED or (slot.state == WAITING and self._default_index is None):
                self._delete_row(slot, "evicted")
            else:
                self._outcome_counts["premature"] += 1
                return slot

    def _find_oldest_of(self, states: tuple[int, ...]) -> RowSlot | None:
        slots = filter(None, map(self._buffer.find_oldest, states))
        return min(slots, key=lambda slot: slot.sequence, default=None)

    def _find_overdue(self) -> RowSlot | None:
        if not self._buffer.state_counts[OVERDUE]:
            self._overdue_sequences.clear()
            return None
        oldest = None
        for class_index, sequences in self._overdue_sequences.items():
            while sequences and self._quotas.has_token(class_index):
                slot = self._buffer.find_sequence(sequences[0])
                if slot and slot.state == OVERDUE and self._labels.class_indices[slot.label_index] == class_index:
                    oldest = oldest if oldest and oldest.sequence < slot.sequence else slot
                    break
                heapq.heappop(sequences)  # it has since been released or corrected
        return oldest

    def _find_in_order(self, is_model_trained: bool) -> RowSlot | None:
        labelled = self._buffer.find_oldest(LABELLED)
        if self._default_index is not None:
            return self._find_with_default(labelled, self._labels.class_indices[self._default_index])
        if labelled is None:
            return None
        waiting = self._buffer.find_oldest(WAITING)
        if waiting is None or labelled.sequence < waiting.sequence:
            # An untrained model would predict its only class for every row, so first rule out a slower class.
            return labelled if is_model_trained or waiting is None or len(self._delays.histograms) > 1 else None
        is_within_burst = is_model_trained and self._delays.label_count <= MIN_BURST
        if not (is_within_burst or self._delays.is_mature(max(self.now - labelled.time, 0), self.now)):
            return None
        while waiting and waiting.sequence < labelled.sequence:
            self._activity.record_mature_row(has_label=False)
            self._buffer.set_state(waiting, BYPASSED)
            waiting = self._buffer.find_oldest(WAITING)
        return labelled

    def _find_with_default(self, labelled: RowSlot | None, default_class: int) -> RowSlot | None:
        waiting = self._buffer.find_oldest(WAITING)
        if labelled and not (waiting and waiting.sequence < labelled.sequence):
            is_default_reported = default_class in self._delays.histograms  # it also arrives as an explicit label
            return labelled if is_default_reported or self.now - labelled.time >= self._label_after else None
        return waiting if waiting and self.now - waiting.time >= self._label_after else None
