"""Apply records to the trainer's state."""

from typing import Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.join.aggregation import SERVED_AGGREGATES_FIELD
from liquid_service.join.segment import StoredRow
from liquid_service.log import Record
from liquid_service.messages import Event, EventBatch, KeyCommand, LateLabels, Message, ServedBatch, TrainingBatch
from liquid_service.messages.unreadable import UNREADABLE_COUNT_PREFIX
from liquid_service.state.batch_training import TrainingExample
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.state.trainer_state import UNJOINED_LABEL_COUNT, PendingRelease, ServingView, TrainerState
from liquid_service.training.faults import FaultTracker
from liquid_service.training.keyed_updater import KeyedModelUpdater
from liquid_service.training.model_updater import ModelUpdater
from liquid_service.training.output import OutputCollector, ProcessorOutput
from liquid_stream import InputError, Rows

_MAX_RELEASED_ROWS = 1024
"""The maximum number of rows that one call takes from the label join, which keeps the caller responsive."""


class RecordProcessor:
    """Takes records, and returns predictions, rejections and metric events. It does no network I/O.

    The model depends on nothing but the state and the records, which is what makes a replay exact. While
    `has_pending_rows` is true, call `release_rows` and not `process_record`. Call `flush_output` before a snapshot.

    Attributes
    ----------
    last_record
        The latest record given to `process_record`.
    """

    def __init__(self, state: TrainerState, faults: FaultTracker) -> None:
        self.state = state
        self.last_record: Record | None = None
        self._model = state.model
        self._join = state.model.join
        self._aggregator = self._join.aggregator
        self._faults = faults
        self._collector = OutputCollector()
        self.updater = _create_updater(state, self._collector, faults)
        self._lookahead_rows: dict[tuple[str, int, int], StoredRow] = {}

    @property
    def has_pending_rows(self) -> bool:
        return self._model.pending_release is not None

    def process_record(self, record: Record, message: Message | RejectedError | None) -> None:
        """`message` is the decoded record, the reason why it cannot be decoded, or None if it has no value."""
        log = self.state.log
        self.last_record = record
        if self._faults.quarantined_records:
            message = self._faults.quarantined_records.get((record.partition_key, record.offset), message)
        if log.min_timestamps and self._precedes_start(record):
            message = None
        release = PendingRelease(self._is_skipped(record), ends_step=False)
        self._model.pending_release = release
        if message is not None:
            self._begin_record(record)
        try:
            if isinstance(message, EventBatch):
                self._process_events(record, message, release.is_skipped)
            elif isinstance(message, RejectedError):
                raise message
            elif message is not None:
                self._process_service_message(record, message, release)
        except (RejectedError, InputError) as error:
            if not release.is_skipped:
                self._collector.add_rejection(record, RejectedError.from_error(error))
        log.offsets[record.partition_key] = record.offset + 1
        self.release_rows()

    def _is_skipped(self, record: Record) -> bool:
        return record.offset < self.state.log.skip_until.get(record.partition_key, 0)

    def _precedes_start(self, record: Record) -> bool:
        return 0 < record.timestamp < self.state.log.min_timestamps.get(record.partition_key, 0)

    def _begin_record(self, record: Record) -> None:
        self.updater.begin_record(record.timestamp)
        if self._join.buffer.can_seal:
            self.updater.flush_predictions()  # they are stored with their rows
            self._join.buffer.seal_and_compact()
        watermark = self.state.log.watermark
        watermark.observe_record(record.timestamp)
        self._join.begin_record(record.timestamp, watermark.time)

    def release_rows(self) -> None:
        """Learn some of the rows that are due. In a range that a rollback skips, they wait for new labels instead."""
        model = self._model
        join = self._join
        release = model.pending_release
        assert release is not None
        for _ in range(_MAX_RELEASED_ROWS):
            released = join.scheduler.pop_row(is_model_trained=model.is_trained)
            if released is None:
                model.pending_release = None
                break
            if release.is_skipped:
                join.restore_row(released.sequence)
                continue
            features = self._extend_features(msgspec.json.decode(released.row.features), released.row)
            if not (release.ends_step and model.partial_step):  # a service message counts once per step
                model.version += 1
            self.updater.add_example(
                TrainingExample(
                    features, released.label, released.row, released.weight, released.observe, released.sequence
                )
            )
        if release.is_skipped:
            join.outcome_counts.clear()
        elif release.ends_step and model.pending_release is None:
            self.updater.finish_step()
        if join.outcome_counts:
            self._collector.output.counts.update(join.outcome_counts)
            join.outcome_counts.clear()

    def _extend_features(self, features: dict[str, Any], row: StoredRow) -> dict[str, Any]:
        """Return what the model predicts and learns: `features` and the window aggregates that `row` got."""
        return self._aggregator.extend_features(features, row) if self._aggregator else features

    def flush_output(self) -> ProcessorOutput:
        """Finish the pending predictions, update the state's counts, and return all output since the last call."""
        self.updater.flush_predictions()
        output = self._collector.take_output()
        log = self.state.log
        if log.publish_from:
            output.predictions = [
                prediction
                for prediction in output.predictions
                if log.should_publish(f"{prediction.topic}:{prediction.partition}", prediction.offset)
            ]
        self.state.counts.update(output.counts)
        self._update_entry_counts()
        return output

    def _update_entry_counts(self) -> None:
        for name, count in self._join.count_entries().items():
            self.state.counts[name] = count

    def create_view(self, is_behind: bool = False) -> tuple[ServingView, ProcessorOutput]:
        """Return a view and the output. If `is_behind`, build no provisional model, as the step will soon be full."""
        self._update_entry_counts()
        classifier = self.updater.latest_model if is_behind else self.updater.build_provisional_model()
        output = self.flush_output()
        self.state.label_health = self._join.report_health()
        return self.state.create_view(classifier), output

    # The user's events

    def predict_ahead(self, record: Record, message: EventBatch) -> None:
        """Predict the events of a record that has not been processed yet. This does not change the state."""
        if self._is_skipped(record) or self._precedes_start(record):
            return
        for index, event in enumerate(message.events):
            if event.row is not None and event.label is None:
                row = _create_row(record, index, event)
                self._lookahead_rows[record.partition_key, record.offset, index] = row
                self.updater.request_prediction(row, event.row, record)

    def get_lookahead_records(self) -> set[tuple[str, int]]:
        """Return the partition key and offset of each record that has been predicted, and not yet processed."""
        return {(partition_key, offset) for partition_key, offset, _ in self._lookahead_rows}

    def _process_events(self, record: Record, message: EventBatch, is_skipped: bool) -> None:
        rejections = list(message.validation_errors)
        for index, event in enumerate(message.events):
            try:
                if event.label is None:
                    self._add_unlabelled_event(record, index, event, is_skipped)
                elif is_skipped:
                    self._join.discard_label(self._join.resolve_id(event.id or "", event.key_value))
                else:
                    self._add_labelled_event(record, index, event)
            except (RejectedError, InputError) as error:
                rejections.append(RejectedError.from_error(error))
        if not is_skipped:
            for path in message.unreadable_fields:
                self._collector.output.counts[UNREADABLE_COUNT_PREFIX + path] += 1
            for rejection in rejections:
                self._collector.add_rejection(record, rejection)

    def _add_unlabelled_event(self, record: Record, index: int, event: Event, is_skipped: bool) -> None:
        assert event.row is not None
        predicted_row = self._lookahead_rows.pop((record.partition_key, record.offset, index), None)
        row = predicted_row or _create_row(record, index, event)
        self._join.add_row(row)
        if predicted_row is None:
            self.updater.request_prediction(row, self._extend_features(event.row, row), None if is_skipped else record)

    def _add_labelled_event(self, record: Record, index: int, event: Event) -> None:
        assert event.label is not None
        if event.row is None:
            self._join.add_label(self._join.resolve_id(str(event.id), event.key_value), event.label)
            return
        source = StoredRow(event.id or "", b"", record.partition_key, record.offset)
        if event.id is not None or not self._join.scheduler.is_idle:
            row = _create_row(record, index, event)
            if not self._join.add_labelled_row(row, event.label):
                return
            source.aggregates = row.aggregates
        elif self._aggregator:
            self._aggregator.add_label(self._aggregator.add_event(source, event.row, record.timestamp), event.label)
            self._collector.output.counts[UNJOINED_LABEL_COUNT] += 1
        self._model.version += 1
        self.updater.add_example(TrainingExample(self._extend_features(event.row, source), event.label, source))

    # The service's messages, each of which ends a step

    def _process_service_message(
        self, record: Record, message: TrainingBatch | LateLabels | ServedBatch | KeyCommand, release: PendingRelease
    ) -> None:
        keys = self.state.idempotency_keys
        body = record.value or b""
        key = None if release.is_skipped else record.idempotency_key
        if key and keys.is_retry(key, body):
            self._collector.output.counts["retries"] += 1
            return
        release.ends_step = True
        self.updater.finish_step()
        if isinstance(message, ServedBatch):
            self._add_served_rows(record, message, release.is_skipped)
        elif isinstance(message, LateLabels):
            self._add_labels(record, message, release.is_skipped)
        elif isinstance(message, KeyCommand):
            if not release.is_skipped:
                self.updater.apply_command(message)
        elif message.y and not release.is_skipped:
            self.updater.train_batch(record, message)
        if key:
            keys.add_key(key, body)

    def _add_served_rows(self, record: Record, served: ServedBatch, is_skipped: bool) -> None:
        is_from_this_model = record.writer_model_name in (None, self.state.settings.model_name)
        for row_id, encoded_features, prediction in zip(served.ids, served.rows, served.predictions, strict=True):
            row = StoredRow(row_id, encoded_features, record.partition_key, record.offset)
            features = msgspec.json.decode(encoded_features)
            served_aggregates = features.pop(SERVED_AGGREGATES_FIELD, None)
            if served_aggregates is not None:
                row.features = msgspec.json.encode(features)
            try:
                if is_from_this_model:
                    row.prediction = prediction
                    if self._aggregator:
                        row.aggregates = self._aggregator.unpack_served_aggregates(served_aggregates, features)
                self._join.add_row(row, may_be_redelivery=False)
            except InputError as error:
                if not is_skipped:
                    self._collector.add_rejection(record, RejectedError(f"the id {row_id!r}: {error}"))
            else:
                self.updater.request_prediction(row, self._extend_features(features, row), None)

    def _add_labels(self, record: Record, labels: LateLabels, is_skipped: bool) -> None:
        if not (record.writer_model_name or labels.observe):
            self._model.classifier.check_many(Rows.from_input([{}] * len(labels.y)), labels.y, labels.w)
        if not is_skipped:
            self._join.check_labels(labels.y, labels.observe)
        for index, (row_id, label) in enumerate(zip(labels.ids, labels.y, strict=True)):
            try:
                resolved_id = self._join.resolve_id(row_id, labels.keys[index] if labels.keys else None)
                if is_skipped:
                    self._join.discard_label(resolved_id)
                else:
                    self._join.add_label(resolved_id, label, labels.w[index] if labels.w else None, labels.observe)
            except RejectedError as error:
                if not is_skipped:
                    self._collector.add_rejection(record, error)


def _create_updater(state: TrainerState, collector: OutputCollector, faults: FaultTracker) -> ModelUpdater:
    if isinstance(state, KeyedTrainerState):
        return KeyedModelUpdater(state, collector, faults)
    return ModelUpdater(state, collector, faults)


def _create_row(record: Record, index: int, event: Event) -> StoredRow:
    """Create the stored row. An event without an id is identified by its record and its `index` in the record."""
    row_id = event.id
    if not row_id:
        row_id = f"{record.partition_key}:{record.offset}"
        if index:
            row_id += f":{index}"
    return StoredRow(row_id, msgspec.json.encode(event.row), record.partition_key, record.offset)
