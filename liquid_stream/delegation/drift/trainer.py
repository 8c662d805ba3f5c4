"""The drift handling that every trainer with a single student shares."""

import abc
from typing import Any, ClassVar

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, create_index_range
from ..base import Drift, Trainer
from .label_runs import LabelRunTracker
from .student_selection import StudentChange, StudentSelector
from .validation_sampler import ROWS_PER_SCORE, ValidationSampler

NO_DRIFT = -1


class SingleStudentTrainer(Trainer, JitStruct):
    """Monitors the student's errors, and passes the training to another voter after a drift.

    A subclass declares the field `predictor`: an `Ensemble` with the attributes `student` and `learned_row_counts`.
    """

    predictor: Any
    student_selector: StudentSelector
    validation_sampler: ValidationSampler
    label_runs: LabelRunTracker
    drift_detected = False
    _saved_attributes: ClassVar[tuple[str, ...]] = ("student_selector", "validation_sampler", "label_runs")
    max_block_rows: ClassVar = 128

    def __init__(self, predictor: Any) -> None:
        super().__init__()
        self.predictor = predictor
        self.student_selector = StudentSelector(len(predictor.voters))
        self.validation_sampler = ValidationSampler(len(predictor.voters))
        self.label_runs = LabelRunTracker()

    @property
    def row_count(self) -> int:
        return self.predictor.voters.row_count

    @abc.abstractmethod
    def _accumulate_errors(self, error_counts: Array, inputs: Any, y: Array) -> None:
        """Add each voter's errors on `inputs` to `error_counts`, of shape (n_voters,). It must be a kernel."""

    @abc.abstractmethod
    def _activate_student(self, change: StudentChange) -> None:
        """Make the voter of `change` the student."""

    @kernel
    def _detect_drift(
        self, inputs: Any, error_mask: Array, logits: Array, points: Array, y: Array, n_classes: int
    ) -> int:
        """Return the index of the first row after a drift, or `NO_DRIFT`.

        During a warning every voter is scored, so that the next student can be selected when the drift is confirmed.

        Parameters
        ----------
        inputs
            The rows, as `_accumulate_errors` takes them.
        error_mask
            The rows that the student misclassifies.
        logits, points
            As in `RareClassDetector.detect_drift`.
        """
        selector = self.student_selector
        ignored_mask = self.label_runs.update_runs(y)
        warning_row, is_drift = selector.drift_detector.detect_drift(error_mask, ignored_mask, y, n_classes)
        if not is_drift:
            is_rare_warning, is_drift = selector.rare_class_detector.detect_drift(logits, points, y)
            if is_rare_warning:
                warning_row = 0
        if warning_row != 0:  # there is no warning, or it begins within this block
            selector.error_counts[:] = 0
            selector.warning_row_count = 0
        if warning_row >= 0:
            warning_inputs = inputs.select_rows(create_index_range(warning_row, len(y)))
            self._accumulate_errors(selector.error_counts, warning_inputs, y[warning_row:])
            selector.warning_row_count += len(y) - warning_row
        return warning_row if is_drift else NO_DRIFT

    @kernel
    def _score_voters(self, inputs: Any, y: Array) -> None:
        self._accumulate_errors(self.validation_sampler.error_counts, inputs, y)
        self.validation_sampler.row_count += len(y)
        if self.validation_sampler.row_count >= ROWS_PER_SCORE:
            self._record_scores()

    def _record_scores(self) -> None:
        scores = self.validation_sampler.flush_scores()
        history = self.predictor.score_history
        history.record_scores(scores)
        history.latest_scores = np.where(self.predictor.learned_row_counts > 0, scores, np.nan)

    def _begin_context(self, stream_row: int) -> None:
        self._switch_student(self._select_student(), stream_row)

    def _recall_voter(self) -> bool:
        """Without training, only a voter that already fits the rows can take over. Return whether one did."""
        change = self._select_student()
        if change.kind == "recalled":
            self._switch_student(change, self.row_count)
            return True
        detector = self.student_selector.drift_detector
        detector.reset_statistics(detector.baseline_error_rate)
        return False

    def _select_student(self) -> StudentChange:
        predictor = self.predictor
        delegating_mask = predictor.expert_delegations != np.arange(len(predictor.voters))
        return self.student_selector.select_student(predictor.student, predictor.learned_row_counts, delegating_mask)

    def _switch_student(self, change: StudentChange, stream_row: int) -> None:
        self.student_selector.deactivate_student(self.predictor.student, change, stream_row)
        self.validation_sampler.rows_since_drift = 0
        self._activate_student(change)
        self.pending_drifts.append(Drift(stream_row, change.kind, change.voter))
