"""Match labels to rows by id."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from crc32c import crc32c

from liquid_service.join.activity import LabelActivity
from liquid_service.join.aggregation import EventAggregator
from liquid_service.join.buffer import JoinBuffer, RowSlot, SavedBuffer
from liquid_service.join.class_quotas import ClassQuotas
from liquid_service.join.delays import LabelDelays
from liquid_service.join.health import PROBLEM_MESSAGES, ClassDelay, LabelHealth, LabelProblem
from liquid_service.join.key_index import hash_id
from liquid_service.join.label_table import LabelTable
from liquid_service.join.scheduler import ReleaseScheduler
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
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages import Label

ID_REUSE_SECONDS = 60
"""A label for an id that is already learned belongs to a new row with that id, if one arrives within this time."""
_MAX_REPEATED_LABELS = 10_000
_MAX_REPORTED_CLASSES = 20
_UNLABELLED_STATES = WAITING, BYPASSED
_LABELLED_STATES = LABELLED, OVERDUE, LEARNED, DEFAULTED


class RepeatedLabel(msgspec.Struct, array_like=True, gc=False):
    """A further label for a learned row. If it `is_correction`, that is applied unless a new row claims the label."""

    timestamp: float
    sequence: int
    label_index: int
    weight: float | None
    is_correction: bool


class SavedJoin(msgspec.Struct):
    buffer: SavedBuffer = msgspec.field(default_factory=SavedBuffer)
    labels: list[tuple[Label, bool]] = []
    repeated_labels: dict[int, RepeatedLabel] = {}
    delays: LabelDelays = msgspec.field(default_factory=LabelDelays)
    quotas: ClassQuotas = msgspec.field(default_factory=ClassQuotas)
    activity: LabelActivity = msgspec.field(default_factory=LabelActivity)
    watermark: float = 0.0
    label_counts_by_key: dict[str, int] = {}


class LabelJoin:
    """Holds rows until they have a label and are mature, and labels until their row arrives.

    For each record call `begin_record`, add its rows and labels, and then take rows from `scheduler.pop_row` until
    there are none. Time comes from the records and never from the clock, so a replay releases the same rows.

    Attributes
    ----------
    aggregator
        If set, it records each row once, and counts each row's current label. A row gets its `aggregates` from it.
    outcome_counts
        How often each outcome has occurred since the caller last cleared it.
    is_complete
        False if some of `saved` could not be loaded.
    """

    def __init__(
        self,
        settings: JoinSettings,
        blobs: BlobStore,
        saved: SavedJoin | None = None,
        aggregator: EventAggregator | None = None,
    ) -> None:
        saved = saved or SavedJoin()
        self._settings = settings
        self.aggregator = aggregator
        self.blobs = blobs
        self.buffer = JoinBuffer(blobs, settings.max_waiting_rows, settings.max_waiting_bytes)
        self.is_complete = self.buffer.load_state(saved.buffer)
        self._labels = LabelTable(settings.max_classes)
        for label, observe in saved.labels:
            self._labels.add_entry(label, observe)
        self._repeated_labels = saved.repeated_labels
        self._delays = saved.delays
        self._quotas = saved.quotas
        self._activity = saved.activity
        self._timestamp = 0.0
        self.outcome_counts: Counter[str] = Counter()
        self.scheduler = ReleaseScheduler(
            settings,
            self.buffer,
            self._labels,
            self._delays,
            self._quotas,
            self._activity,
            self.outcome_counts,
            self._aggregate_label,
        )
        self.scheduler.now = saved.watermark

    def export_state(self) -> SavedJoin:
        """The result shares state with this join, so encode it before the join changes."""
        return SavedJoin(
            buffer=self.buffer.export_state(),
            labels=self._labels.entries,
            repeated_labels=self._repeated_labels,
            delays=self._delays,
            quotas=self._quotas,
            activity=self._activity,
            watermark=self.scheduler.now,
        )

    def begin_record(self, timestamp: float, watermark: float) -> None:
        self._timestamp = timestamp or watermark
        self.scheduler.now = watermark
        self.buffer.begin_record(watermark)
        while self._repeated_labels:
            key, repeated = next(iter(self._repeated_labels.items()))
            is_recent = watermark - repeated.timestamp <= ID_REUSE_SECONDS
            if is_recent and len(self._repeated_labels) <= _MAX_REPEATED_LABELS:
                break
            del self._repeated_labels[key]
            slot = self.buffer.find_sequence(repeated.sequence)
            if repeated.is_correction and slot and slot.state == LEARNED:
                self._set_label(slot, repeated.label_index, repeated.weight)

    # Rows

    def add_row(self, row: StoredRow, may_be_redelivery: bool = True) -> None:
        """Add an unlabelled row. The same id and features again are a redelivery; other features are a new row."""
        key = self._hash_row_id(row)
        fingerprint = crc32c(row.features)
        previous = self.buffer.find_key(key)
        state = previous.state if previous else DELETED
        is_same_row = previous and state != EARLY and previous.fingerprint == fingerprint
        if previous and is_same_row and (may_be_redelivery or state in _UNLABELLED_STATES):
            self.outcome_counts["duplicate"] += 1
            self._copy_aggregates(previous, row)
            return
        reference = self._aggregate_row(row)
        if state in _UNLABELLED_STATES:  # the client holds the newer prediction, so the newer row is kept
            self.outcome_counts["duplicate"] += 1
        slot = self._append_row(key, fingerprint, WAITING, row, previous, reference)
        repeated = self._repeated_labels.pop(key, None)
        if previous and state == EARLY:
            self._join_label(slot, previous.label_index, previous.segment.get_weight(previous.index))
        elif repeated and self._timestamp - repeated.timestamp <= ID_REUSE_SECONDS:
            self._join_label(slot, repeated.label_index, repeated.weight)

    def add_labelled_row(self, row: StoredRow, label: Label) -> bool:
        """Add an event that carries its label. Return True if the caller is to learn it at once.

        If a row with its id waits, the event is that row's label.
        """
        label_index = self._labels.intern_label(label)
        key = self._hash_row_id(row)
        fingerprint = crc32c(row.features)
        previous = self.buffer.find_key(key)
        if previous and previous.state != EARLY:
            is_same_row = previous.fingerprint == fingerprint
            version_key = hash_id(f"{row.id}\0{fingerprint}")
            if is_same_row or previous.state in _UNLABELLED_STATES or self.buffer.find_key(version_key):
                if not is_same_row:  # remembered, so that its redelivery is not taken for a new row
                    self.buffer.append_row(version_key, fingerprint, LEARNED, StoredRow())
                self._label_existing_row(key, previous, label_index, None, row if is_same_row else None)
                return False
        reference = self._aggregate_row(row)
        self.outcome_counts["prelabelled"] += 1
        if self.scheduler.is_idle:
            slot = self._append_row(
                key, fingerprint, LEARNED, StoredRow(aggregates=row.aggregates), previous, reference
            )
            slot.segment.set_label(slot.index, label_index, None)
            self._aggregate_label(slot)
            return True
        self._accept_label(self._append_row(key, fingerprint, WAITING, row, previous, reference), label_index, None)
        return False

    def _hash_row_id(self, row: StoredRow) -> int:
        return hash_id(row.id)

    def _append_row(
        self, key: int, fingerprint: int, state: int, row: StoredRow, previous: RowSlot | None, reference: bytes
    ) -> RowSlot:
        if previous and previous.state not in (LABELLED, OVERDUE):
            self.buffer.set_state(previous, DELETED)
        if state == WAITING:
            self._activity.record_row(self.scheduler.now)
        slot = self.buffer.append_row(key, fingerprint, state, row)
        slot.segment.set_last_reference(reference)
        return slot

    # Window aggregates

    def _aggregate_row(self, row: StoredRow) -> bytes:
        """Record a new row and return its reference. An `InputError` leaves the join unchanged."""
        if self.aggregator is None:
            return b""
        return self.aggregator.add_event(row, msgspec.json.decode(row.features), self._timestamp)

    def _copy_aggregates(self, original: RowSlot, row: StoredRow) -> None:
        """Give a redelivered row the aggregates of its first delivery, which include neither itself nor its label."""
        if self.aggregator:
            row.aggregates = self.buffer.read_row(original).aggregates

    def _get_aggregate_reference(self, slot: RowSlot) -> bytes:
        return slot.reference

    def _aggregate_label(self, slot: RowSlot, is_retraction: bool = False) -> None:
        if self.aggregator and (reference := self._get_aggregate_reference(slot)):
            label, _ = self._labels.entries[slot.label_index]
            self.aggregator.add_label(reference, label, is_retraction)

    # Labels

    def resolve_id(self, row_id: str, key_value: Any) -> str:
        """Return the id to pass with a label whose `key_field` is `key_value`. Only `KeyedLabelJoin` changes it."""
        return row_id

    def check_labels(self, labels: Iterable[Label], observe: bool) -> None:
        """Raise the `RejectedError` that `add_label` would raise for any of `labels`, before any of them is added."""
        for label in labels:
            self._labels.intern_label(label, observe)

    def add_label(self, row_id: str, label: Label, weight: float | None = None, observe: bool = False) -> None:
        label_index = self._labels.intern_label(label, observe)
        key = hash_id(row_id)
        if slot := self.buffer.find_key(key):
            self._label_existing_row(key, slot, label_index, weight)
        else:
            slot = self.buffer.append_row(key, 0, EARLY, StoredRow())
            slot.segment.set_label(slot.index, label_index, weight)

    def _label_existing_row(
        self, key: int, slot: RowSlot, label_index: int, weight: float | None, row: StoredRow | None = None
    ) -> None:
        """Apply a label to the entry in `slot`, as its first label, a duplicate or a correction.

        `row` is given if the label arrived in a copy of the row's event, and so cannot belong to another row.
        """
        if slot.state in _UNLABELLED_STATES:
            self._join_label(slot, label_index, weight)
            return
        class_indices = self._labels.class_indices
        repeated = self._repeated_labels.get(key)
        if repeated and class_indices[repeated.label_index] == class_indices[label_index]:
            self.outcome_counts["duplicate"] += 1
        elif self._is_correction(slot, label_index):
            self.outcome_counts["corrected"] += 1
            self._correct_label(key, slot, label_index, weight, row)
        else:
            self.outcome_counts["duplicate"] += 1
            if slot.state != EARLY and row is None:
                self._store_repeated_label(key, slot, label_index, weight, is_correction=False)

    def _is_correction(self, slot: RowSlot, label_index: int) -> bool:
        """Return whether the label's class differs from that of the label in `slot`."""
        if slot.state != EARLY and slot.fingerprint == 0:  # older formats stored only the id, without its label
            return False
        return self._labels.class_indices[label_index] != self._labels.class_indices[slot.label_index]

    def _correct_label(
        self, key: int, slot: RowSlot, label_index: int, weight: float | None, row: StoredRow | None
    ) -> None:
        if slot.state == EARLY:
            self._set_label(slot, label_index, weight)
            return
        self._record_label(slot, self._labels.class_indices[label_index])
        if row is not None:
            if slot.state == LEARNED:  # its features may not have been stored
                original = slot
                self._copy_aggregates(original, row)
                slot = self._append_row(key, original.fingerprint, LEARNED, row, original, original.reference)
                slot.segment.set_label(slot.index, original.label_index, None)
            self._set_label(slot, label_index, weight)
        elif slot.state == LEARNED:  # `begin_record` applies the correction later, unless a new row reuses the id
            self._store_repeated_label(key, slot, label_index, weight, is_correction=True)
        else:
            self._store_repeated_label(key, slot, label_index, weight, is_correction=False)
            self._set_label(slot, label_index, weight)

    def _store_repeated_label(
        self, key: int, slot: RowSlot, label_index: int, weight: float | None, is_correction: bool
    ) -> None:
        """Keep the label for `ID_REUSE_SECONDS`, in case it belongs to a new row with the same id."""
        self._repeated_labels.pop(key, None)  # the dict stays in order of arrival
        self._repeated_labels[key] = RepeatedLabel(self._timestamp, slot.sequence, label_index, weight, is_correction)

    def _join_label(self, slot: RowSlot, label_index: int, weight: float | None) -> None:
        self.outcome_counts["joined"] += 1
        self._accept_label(slot, label_index, weight)

    def _accept_label(self, slot: RowSlot, label_index: int, weight: float | None) -> None:
        self._record_label(slot, self._labels.class_indices[label_index])
        if slot.state == BYPASSED:  # it was counted as a mature row without a label
            self._activity.labelled_count += 1
        self._set_label(slot, label_index, weight)

    def _record_label(self, slot: RowSlot, class_index: int) -> None:
        now = self.scheduler.now
        self._delays.record_delay(class_index, max(now - slot.time, 0), now)
        self._quotas.count_label(class_index)
        self._activity.record_label(class_index, now)

    def _set_label(self, slot: RowSlot, label_index: int, weight: float | None) -> None:
        if slot.state in _LABELLED_STATES:
            self._aggregate_label(slot, is_retraction=True)
        slot.segment.set_label(slot.index, label_index, weight)
        self._aggregate_label(slot)
        if slot.state == WAITING:
            self.buffer.set_state(slot, LABELLED)
        elif slot.state in (BYPASSED, LEARNED, DEFAULTED, OVERDUE) and self.buffer.read_row(slot).features:
            self.scheduler.add_overdue(slot)

    def discard_label(self, row_id: str) -> None:
        """A rollback skips this id's label. Its row waits for another, and never takes the default label."""
        slot = self.buffer.find_key(hash_id(row_id))
        if slot and slot.state == WAITING:
            self.buffer.set_state(slot, BYPASSED)

    def restore_row(self, sequence: int) -> None:
        """A released row was not learned, so it waits for another label. It never takes the default label."""
        slot = self.buffer.find_sequence(sequence)
        if slot and slot.state in (LEARNED, DEFAULTED):
            self._aggregate_label(slot, is_retraction=True)
            self.buffer.set_state(slot, BYPASSED)

    def import_entries(self, entries: Iterable[dict[str, Any]]) -> None:
        """Add the plain entries that a migration has read from an older format."""
        for entry in entries:
            row = msgspec.convert(entry["row"], StoredRow)
            slot = self.buffer.append_row(
                hash_id(entry["id"]), crc32c(row.features), entry["state"], row, entry["time"]
            )
            if entry["label"] is not None:
                label_index = self._labels.intern_label(entry["label"], entry["observe"])
                slot.segment.set_label(slot.index, label_index, entry["weight"])
            if self.buffer.can_seal:
                self.buffer.seal_and_compact()

    # Reports

    def count_entries(self) -> dict[str, int]:
        """Count the rows without a label, the labelled rows that are not yet learned, and the labels without a row."""
        counts = self.buffer.state_counts
        return {
            "waiting": counts[WAITING] + counts[BYPASSED],
            "labelled": counts[LABELLED] + counts[OVERDUE],
            "early": counts[EARLY],
        }

    def report_health(self) -> LabelHealth:
        settings = self._settings
        activity = self._activity
        delays = self._delays
        now = self.scheduler.now
        class_delays = [
            ClassDelay(
                self._labels.entries[class_index][0],
                round(count),
                delays.compute_quantile(class_index, 0.5),
                delays.compute_quantile(class_index, 0.99),
            )
            for class_index, count in delays.class_counts.items()
        ]
        problems: dict[LabelProblem, bool] = {
            "stopped": activity.have_labels_stopped(now, settings.label_after),
            "one_class": settings.default_label is None and activity.is_one_class,
        }
        return LabelHealth(
            maturity_seconds=settings.label_after or (delays.horizon if len(class_delays) > 1 else None),
            labelled_share=min(activity.labelled_count / activity.mature_count, 1) if activity.mature_count else None,
            seconds_since_label=activity.get_seconds_since_label(now) if activity.label_count else None,
            delays=sorted(class_delays, key=lambda delay: -delay.p99_seconds)[:_MAX_REPORTED_CLASSES],
            problems={problem: PROBLEM_MESSAGES[problem] for problem, is_present in problems.items() if is_present},
        )
