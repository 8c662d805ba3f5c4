"""Apply examples, batches and commands to the models of the keys."""

import time
from typing import Any

from liquid_service.errors import RejectedError
from liquid_service.join.keyed_join import OBSERVE_ERROR_MESSAGE
from liquid_service.join.segment import StoredRow
from liquid_service.log import Record
from liquid_service.messages import KeyCommand, TrainingBatch
from liquid_service.messages.row_keys import decode_json_rows
from liquid_service.monitoring.reports import StepReport
from liquid_service.state.batch_training import TrainingExample
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.state.trainer_state import DELETED_KEY_COUNT, UNJOINED_LABEL_COUNT
from liquid_service.training.faults import FaultTracker
from liquid_service.training.keyed_batcher import KeyedPredictionBatcher
from liquid_service.training.keyed_training import KeyedBatchTrainer
from liquid_service.training.model_updater import ModelUpdater, get_scored_predictions
from liquid_service.training.output import OutputCollector
from liquid_stream import InputError, LiquidClassifier, SnapshotError, Verdict
from liquid_stream.keyed.delegation import find_class_indices
from liquid_stream.parsing.names import abbreviate_name

MIN_STEP_ROWS = 16
MAX_STEP_ROWS = 4096
"""A step is large so that each of many keys has several rows in it, which they learn on different cores."""
STEP_FRACTION = 1 / 8
"""Between those bounds, a step has at most this fraction of the rows learned."""
STEP_WINDOW_SECONDS = 1.0
"""A step also ends when the records' timestamps enter another interval of this length."""
IDLE_STEP_SECONDS = 1.5
"""After this long without a record, the next one would be in another interval, so the step ends without waiting."""


class KeyedModelUpdater(ModelUpdater):
    """Trains a model for each key. It builds no provisional model."""

    def __init__(self, state: KeyedTrainerState, collector: OutputCollector, faults: FaultTracker) -> None:
        super().__init__(state, collector, faults)
        self._keyed_model = state.model
        self._models = state.model.require_models()
        self._key_reader = state.key_reader
        self._batcher = KeyedPredictionBatcher(state, collector)

    def build_provisional_model(self) -> LiquidClassifier:
        return self.latest_model

    def request_prediction(self, row: StoredRow, features: dict[str, Any], record: Record | None) -> None:
        self._batcher.add_row(row, features, record)

    # Steps

    def begin_record(self, timestamp: float) -> None:
        window = int(timestamp // STEP_WINDOW_SECONDS)
        if window != self._keyed_model.step_window:
            self.finish_step()
            self._keyed_model.step_window = window

    def is_step_overdue(self, idle_seconds: float) -> bool:
        return bool(self._model.partial_step) and idle_seconds >= IDLE_STEP_SECONDS

    def add_example(self, example: TrainingExample) -> None:
        self._model.partial_step.append(example)
        step_rows = min(max(STEP_FRACTION * self._models.rows_learned, MIN_STEP_ROWS), MAX_STEP_ROWS)
        if len(self._model.partial_step) >= step_rows:
            self.finish_step()

    def finish_step(self) -> None:
        if examples := self._model.partial_step:
            self._model.partial_step = []
            self._train_examples(examples)

    def _train_examples(self, examples: list[TrainingExample]) -> None:
        self.flush_predictions()
        self.rows_before_step = self._models.rows_learned
        trainer = KeyedBatchTrainer(self._models, self._key_reader, self._faults.isolate_step(self.rows_before_step))
        start_time = time.perf_counter()
        reports = []
        for group, outcome in trainer.train_examples(examples):
            if isinstance(outcome, RejectedError):
                key = self._key_reader.find_key(group[0].features)
                self._reject_example(group[0], outcome, is_final=True, key=key)
            else:
                reports.append(_create_report(group, outcome))
        if reports:
            self._collector.add_report(StepReport.concatenate_reports(reports, time.perf_counter() - start_time))

    # Messages

    def train_batch(self, record: Record, batch: TrainingBatch) -> None:
        """Learn a batch as one step. Each invalid row becomes a dead letter, and the other rows are learned."""
        if batch.observe:
            raise RejectedError(OBSERVE_ERROR_MESSAGE)
        aggregator = self._model.join.aggregator
        examples = []
        references = []
        for index, features in enumerate(decode_json_rows(batch.get_json_rows())):
            source = StoredRow("", b"", record.partition_key, record.offset)
            example = TrainingExample(features, batch.y[index], source, batch.w[index] if batch.w else None)
            if aggregator:
                try:
                    references.append(aggregator.add_event(source, features, record.timestamp))
                except InputError as error:
                    self._reject_example(example, RejectedError.from_error(error), is_final=True)
                    continue
                example.features = aggregator.extend_features(features, source)
            examples.append(example)
        self._train_examples(examples)
        if not all(example.is_rejected for example in examples):
            self._model.version += 1
        if aggregator:
            for example, reference in zip(examples, references, strict=True):
                if not example.is_rejected:
                    aggregator.add_label(reference, example.label)
                    self._collector.output.counts[UNJOINED_LABEL_COUNT] += 1

    def apply_command(self, command: KeyCommand) -> None:
        self.flush_predictions()
        if command.model is not None:
            try:
                self._models.replace_key(command.key, command.model)
            except SnapshotError as error:
                raise RejectedError(f"the model for the key {abbreviate_name(command.key)}: {error}") from None
        elif self._keyed_model.delete_key(command.key):
            self._collector.output.counts[DELETED_KEY_COUNT] += 1
        else:
            raise RejectedError(f"there is nothing to delete for the key {abbreviate_name(command.key)}", "not_found")
        self._model.version += 1


def _create_report(examples: list[TrainingExample], verdict: Verdict) -> StepReport:
    """Describe the rows of one key. Their labels take the form that its predictions have."""
    labels = [example.label for example in examples]
    class_indices = find_class_indices(verdict.labels, labels).tolist()
    y = [label if index < 0 else verdict.labels[index] for label, index in zip(labels, class_indices, strict=True)]
    served_rows = [example.source for example in examples]
    served_probabilities = [row.probabilities for row in served_rows]
    return StepReport.from_verdict(y, verdict, get_scored_predictions(served_rows, verdict), served_probabilities)
