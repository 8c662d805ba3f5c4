"""Apply examples and batches to the model, in steps that do not depend on timing."""

from functools import partial
from typing import Any

import msgspec
import numpy as np

from liquid_service.errors import RejectedError
from liquid_service.join.segment import StoredRow
from liquid_service.log import Record
from liquid_service.messages import KeyCommand, TrainingBatch
from liquid_service.monitoring.reports import StepReport
from liquid_service.state.batch_training import BatchTrainer, TrainingExample, TrainingStep, bisect_rejections
from liquid_service.state.trainer_state import UNJOINED_LABEL_COUNT, TrainerState
from liquid_service.training.faults import FaultTracker
from liquid_service.training.output import OutputCollector
from liquid_service.training.prediction_batcher import PredictionBatcher
from liquid_stream import LiquidClassifier, Verdict
from liquid_stream.aggregates.events import BatchSource
from liquid_stream.aggregates.frames import append_to_batch

STEP_ROWS = 128
"""Events are learned this many at a time."""
_MAX_UNLEARNED_FRACTION = 1 / 8
"""A provisional model predicts if the partial step has more than this fraction of the rows learned."""
_MAX_LISTED_ROWS = 50


class ModelUpdater:
    """Predicts rows before the model next changes, and trains it. `KeyedModelUpdater` does so for a model per key.

    Attributes
    ----------
    rows_before_step
        The number of rows that the model had learned when its latest step began.
    """

    def __init__(self, state: TrainerState, collector: OutputCollector, faults: FaultTracker) -> None:
        self._state = state
        self._model = state.model
        self._collector = collector
        self._faults = faults
        self._batcher = PredictionBatcher(state.settings, collector)
        self._excluded_columns = state.settings.excluded_columns
        self._provisional_model: LiquidClassifier | None = None
        self._provisional_count = 0
        self.rows_before_step = 0

    @property
    def latest_model(self) -> LiquidClassifier:
        """The provisional model, if one has been built since the last step, and otherwise the model."""
        return self._provisional_model or self._model.classifier

    def build_provisional_model(self) -> LiquidClassifier:
        self.flush_predictions()
        self._provisional_model = self._state.build_provisional_model(partial(self._report_outcome, is_final=False))
        self._provisional_count = len(self._model.partial_step)
        return self._provisional_model

    def request_prediction(self, row: StoredRow, features: dict[str, Any], record: Record | None) -> None:
        unlearned_count = len(self._model.partial_step) - self._provisional_count
        if self._model.has_only_first_class:
            self._provisional_model = None
        elif unlearned_count and unlearned_count > _MAX_UNLEARNED_FRACTION * self.latest_model.rows_learned:
            self.build_provisional_model()
        self._batcher.add_row(row, features, record)

    def flush_predictions(self) -> None:
        self._batcher.predict_rows(self.latest_model, self._model.version)

    def begin_record(self, timestamp: float) -> None:
        """Called before each record. With one model, the timestamps do not affect the steps."""

    def is_step_overdue(self, idle_seconds: float) -> bool:
        """Return whether to finish the partial step after `idle_seconds` without a record."""
        return False  # the provisional model has learned it

    def apply_command(self, command: KeyCommand) -> None:
        raise RejectedError("the message is a command for a key, but key_field is not set")

    def add_example(self, example: TrainingExample) -> None:
        self._model.partial_step.append(example)
        if len(self._model.partial_step) >= STEP_ROWS:
            self.finish_step()

    def finish_step(self) -> None:
        """Learn the partial step, however few rows it has."""
        if examples := self._model.partial_step:
            trainer = self._begin_step()
            self._model.partial_step = []
            trainer.train_examples(examples, self._excluded_columns, self._report_outcome)
            self._model.classifier = trainer.model

    def _begin_step(self) -> BatchTrainer:
        self.flush_predictions()
        self._provisional_model = None
        self._provisional_count = 0
        self.rows_before_step = self._model.classifier.rows_learned
        return BatchTrainer(self._model.classifier, self._faults.isolate_step(self.rows_before_step))

    def _report_outcome(
        self, examples: list[TrainingExample], outcome: TrainingStep | RejectedError, is_final: bool = True
    ) -> None:
        """Score or dead-letter each example once, although provisional models may train on it many times."""
        if isinstance(outcome, RejectedError):
            self._reject_example(examples[0], outcome, is_final)
            return
        model, verdict, seconds = outcome
        served_rows = [example.source for example in examples]
        report = StepReport.from_step(
            model,
            model.normalize_labels([example.label for example in examples]),
            verdict,
            seconds if is_final else None,
            observe=examples[0].observe,
            served_predictions=get_scored_predictions(served_rows, verdict),
            served_probabilities=[row.probabilities for row in served_rows],
            is_unscored=[not example.is_scored for example in examples],
        )
        self._record_scores([example.source for example in examples if not example.is_scored], report)
        for example in examples:
            example.is_scored = True

    def _record_scores(self, sources: list[StoredRow], report: StepReport) -> None:
        """`sources` has the record of each row in `report`."""
        if self._state.settings.is_comparable:
            self._model.scores.add_rows(sources, report.y, report.predictions, report.true_probabilities)
        self._collector.add_report(report)

    def _reject_example(
        self, example: TrainingExample, rejected: RejectedError, is_final: bool, key: str | None = None
    ) -> None:
        source = example.source
        if not example.is_rejected:
            example.is_rejected = True
            value = msgspec.json.encode({"x": example.features, "y": example.label})
            reason = f"the id {source.id!r}: {rejected}" if source.id else str(rejected)
            record = Record(source.partition_key, source.offset, value=value)
            self._collector.add_rejection(record, RejectedError(reason, rejected.code), key)
        if is_final and example.sequence is not None:  # the label may be the invalid part, so wait for another
            self._model.join.restore_row(example.sequence)

    def train_batch(self, record: Record, batch: TrainingBatch) -> None:
        """Learn a batch as one step.

        If a service validated and wrote the batch, only its invalid rows are rejected. Otherwise the whole batch is.
        """
        aggregates = self._model.aggregates
        batch_rows = batch.rows
        if aggregates:
            batch_rows = append_to_batch(
                batch.rows, *aggregates.preview_events(BatchSource(batch.rows), record.timestamp)
            )
        trainer = self._begin_step()
        row_count = len(batch.y)
        all_rows = slice(0, row_count)

        def train_part(part: slice) -> TrainingStep:
            rows = batch_rows
            if part != all_rows:
                row_indices = np.arange(row_count)
                rows = rows.filter_rows((row_indices >= part.start) & (row_indices < part.stop))
            return trainer.train_rows(rows, batch.y[part], batch.w and batch.w[part], batch.observe)

        rejections: dict[int, RejectedError] = {}
        outcomes = (
            bisect_rejections(train_part, 0, row_count)
            if record.writer_model_name
            else [(all_rows, train_part(all_rows))]
        )
        for part, outcome in outcomes:
            if isinstance(outcome, RejectedError):
                rejections[part.start] = outcome
            else:
                model, verdict, seconds = outcome
                y = model.normalize_labels(batch.y[part])
                report = StepReport.from_step(model, y, verdict, seconds, observe=batch.observe)
                self._record_scores([StoredRow("", b"", record.partition_key, record.offset)] * len(y), report)
        self._model.classifier = trainer.model
        has_learned_rows = len(rejections) < row_count
        if has_learned_rows:
            self._model.version += 1
            self._aggregate_batch(record, batch, [index for index in range(row_count) if index not in rejections])
        if rejections:
            first_error = next(iter(rejections.values()))
            reason = str(first_error)
            if has_learned_rows:
                indices = ", ".join(map(str, list(rejections)[:_MAX_LISTED_ROWS]))
                reason += f" ({len(rejections)} of its {row_count} rows were left out: {indices})"
            self._collector.add_rejection(record, RejectedError(reason, first_error.code))

    def _aggregate_batch(self, record: Record, batch: TrainingBatch, learned_indices: list[int]) -> None:
        """Record all rows of a batch in the window aggregates, and then the labels of those that were learned."""
        if aggregates := self._model.aggregates:
            (keys, times, _), _ = aggregates.record_events(BatchSource(batch.rows), record.timestamp)
            labels = [batch.y[index] for index in learned_indices]
            aggregates.record_labels(keys[learned_indices], times[learned_indices], labels)
            self._collector.output.counts[UNJOINED_LABEL_COUNT] += len(labels)


def get_scored_predictions(served_rows: list[StoredRow], verdict: Verdict) -> list[Any]:
    """Return each row's served prediction or, if it was not served, its prediction in `verdict`."""
    return [
        current if row.prediction is None and row.probabilities is None else row.prediction
        for row, current in zip(served_rows, verdict.predictions, strict=True)
    ]
