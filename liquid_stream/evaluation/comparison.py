"""Prequential comparison of several models in one pass over a stream, in memory that does not grow with the stream."""

import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from liquid_stream.aggregates import WindowAggregates
from liquid_stream.base import StreamClassifier
from liquid_stream.datasets import Context, LabelledData
from liquid_stream.decision import DecisionRule
from liquid_stream.evaluation import scores
from liquid_stream.evaluation.column_importance import ColumnImportance
from liquid_stream.evaluation.curves import CurveWindow, compute_relative_log_losses
from liquid_stream.evaluation.label_delay import LabelQueue, TimeDelay
from liquid_stream.evaluation.protocols import (
    BatchPrediction,
    begin_task,
    compute_context_accuracies,
    predict_batch,
    predict_then_learn,
)
from liquid_stream.parsing.rows import Rows

CURVE_POINT_COUNT = 120
MIN_ROWS_PER_POINT = 32
MAX_LISTED_DRIFTS = 1_000


class ModelEvaluator:
    """One model in a comparison, and its measurements.

    Parameters
    ----------
    name
        The model's key in the result.
    model
        A classifier with `learn_many` and `predict_proba_many`.
    title
        The display name. Defaults to `name`.
    max_rows
        `compare_models` stops evaluating the model after this many rows.
    label_delay
        A batch is learned once this many further rows have been predicted, or once this much event time has passed.
    aggregates
        Window aggregates to add to the rows. They receive a batch's labels when the model does.
    get_source_row
        Maps a row's index in the stream to its index in the source file.

    Attributes
    ----------
    importance
        If set, it receives each batch before the model, a `LiquidClassifier`, learns it.
    score
        The prequential score so far.
    elapsed_seconds
        The wall time spent on decoding, predicting and learning.
    is_stopped
        Whether evaluation stopped at `max_rows`, before the end of the stream.
    other_accuracies_at_stop
        The accuracies of the models that were still running at that point, by name.
    accuracy_matrix
        Test accuracies with shape (n_learned_contexts, n_contexts).
    drifts
        The first `MAX_LISTED_DRIFTS` drifts. `row` is a drift's index in the source, and `at` its index in the stream.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        *,
        title: str | None = None,
        max_rows: float = math.inf,
        label_delay: int | TimeDelay = 0,
        aggregates: WindowAggregates | None = None,
        get_source_row: Callable[[int], int] = lambda row: row,
    ) -> None:
        self.name = name
        self.model = model
        self.title = title or name
        self.max_rows = max_rows
        self.label_delay = label_delay
        self.aggregates = aggregates
        self.get_source_row = get_source_row
        self.importance: ColumnImportance | None = None
        self.score = scores.Score()
        self.elapsed_seconds = 0.0
        self.is_stopped = False
        self.other_accuracies_at_stop: dict[str, float] = {}
        self.accuracy_matrix: list[list[float]] = []
        self.drifts: list[dict[str, Any]] = []
        self._label_queue = LabelQueue(label_delay)
        self._last_learned_label: Any = None
        self._last_learned_label_correct_count = 0
        self._windows_by_start: defaultdict[int, CurveWindow] = defaultdict(CurveWindow)

    def evaluate_batch(self, X: pd.DataFrame | Rows, y: pd.Series, window_start: int) -> None:
        """Predict and learn a batch, and add it to the curve window that begins at row `window_start`."""
        start_time = time.perf_counter()
        self._label_queue.advance_time(X)
        self.learn_pending_batches()
        features = self.aggregates.add_events(X) if self.aggregates else X
        self.elapsed_seconds += time.perf_counter() - start_time

        self._last_learned_label_correct_count += y.tolist().count(self._last_learned_label)
        if self.importance:
            self.importance.add_batch(self.model, features)

        start_time = time.perf_counter()
        if self.label_delay:
            prediction = predict_batch(self.model, features)
            self._label_queue.add_batch(features, y)
            self.learn_pending_batches()
        else:
            prediction = predict_then_learn(self.model, features, y)
            self._last_learned_label = y.iloc[-1]
            if self.aggregates:
                self.aggregates.add_labels(X, y)
        self.elapsed_seconds += time.perf_counter() - start_time
        self._update_scores(y, prediction, self._windows_by_start[window_start])
        self._record_drifts()

    def learn_pending_batches(self, is_stream_finished: bool = False) -> None:
        """Learn the pending batches whose labels have arrived, or all of them if `is_stream_finished`."""
        for X, y in self._label_queue.pop_batches(is_stream_finished):
            if self.aggregates:
                self.aggregates.add_labels(X, y)
            self.model.learn_many(X, y)
            self._last_learned_label = y.iloc[-1]

    def _update_scores(self, y: pd.Series, prediction: BatchPrediction, window: CurveWindow) -> None:
        probability_scores = self.score.probability_scores
        previous_correct_count = self.score.correct_counts.total()
        previous_log_loss = probability_scores.total_log_loss
        self.score.update(y, *prediction)
        window.row_count += len(y)
        window.correct_count += self.score.correct_counts.total() - previous_correct_count
        window.log_loss_sum += probability_scores.total_log_loss - previous_log_loss
        if len(prediction.labels):
            window.scored_class_counts.update(y.tolist())
        for voter in getattr(self.model, "students", ()):
            window.student_row_counts[voter] += len(y)

    def _record_drifts(self, refresh_reasons: bool = False) -> None:
        """Append the model's new drifts to `drifts`, and update the reasons of those that the model still holds.

        A reason can change after its drift is reported, so `refresh_reasons` updates them even without a new drift.
        """
        drift_count = sum(getattr(self.model, "drift_counts", {}).values())
        has_new_drifts = len(self.drifts) < min(drift_count, MAX_LISTED_DRIFTS)
        if not drift_count or not (has_new_drifts or refresh_reasons):
            return
        recent_drifts = zip(self.model.drifts, self.model.drift_reasons, strict=True)
        first_index = drift_count - len(self.model.drifts)
        for index, (drift, reason) in enumerate(recent_drifts, first_index):
            if len(self.drifts) <= index < MAX_LISTED_DRIFTS:
                self.drifts.append({**drift._asdict(), "row": self.get_source_row(drift.row), "at": drift.row})
            if index < len(self.drifts):
                self.drifts[index] |= {"reason": str(reason), "moved": [str(shift.column) for shift in reason.moved]}

    def build_summary(self, decision: DecisionRule) -> dict[str, Any]:
        """Return the model's entry in the `models` list of `compare_models`."""
        self._record_drifts(refresh_reasons=True)
        score = self.score
        delay = self.label_delay
        summary: dict[str, Any] = {
            "name": self.name,
            "title": self.title,
            "rows": score.rows,
            "accuracy": score.accuracy,
            "last_learned_label_accuracy": self._last_learned_label_correct_count / (score.rows or math.nan),
            **dict.fromkeys(("log_loss", "base_log_loss", "skill", "roc_auc", "pr_auc")),
            **score.probability_scores.compute_scores(decision),
            "label_delay": None if isinstance(delay, TimeDelay) else delay,
            "label_delay_seconds": delay.seconds if isinstance(delay, TimeDelay) else None,
            "macro_f1": score.macro_f1,
            "calibration_error": score.calibration_error,
            "rows_per_second": score.rows / self.elapsed_seconds if self.elapsed_seconds else math.nan,
            "recall": [{"label": label, "recall": recall} for label, recall in score.recall.items()],
            "curve": self._summarize_curve(),
        }
        if self.importance:
            summary["important_columns"] = self.importance.build_summary()
        if self.is_stopped:
            summary["others_on_the_same_rows"] = self.other_accuracies_at_stop
        elif self.accuracy_matrix:
            summary |= self._summarize_accuracy_matrix()
        voter_count = len(getattr(self.model, "weights", ()))
        if voter_count > 1:
            summary |= self._summarize_voters(voter_count)
        return summary

    def _summarize_curve(self) -> list[dict[str, float]]:
        """Return a point for each window. `row` is its end in the stream, and `source_row` its end in the source."""
        windows = self._windows_by_start
        relative_losses = compute_relative_log_losses([*windows.values()], self.score.probability_scores.class_counts)
        return [
            {
                "row": start + window.row_count,
                "source_row": self.get_source_row(start + window.row_count - 1) + 1,
                "accuracy": window.accuracy,
                "log_loss": window.log_loss,
                "relative_log_loss": relative_loss,
            }
            for (start, window), relative_loss in zip(windows.items(), relative_losses, strict=True)
        ]

    def _summarize_accuracy_matrix(self) -> dict[str, Any]:
        matrix = np.array(self.accuracy_matrix)
        return {
            "matrix": self.accuracy_matrix,
            "final_accuracy": scores.final_accuracy(matrix),
            "forgetting": scores.forgetting(matrix),
            "backward_transfer": scores.backward_transfer(matrix),
            "forward_transfer": scores.forward_transfer(matrix),
        }

    def _summarize_voters(self, voter_count: int) -> dict[str, Any]:
        """Return the drifts, the contexts, and the fraction of each curve window in which each voter was a student."""
        windows = self._windows_by_start.values()
        return {
            "drift_counts": dict(self.model.drift_counts),
            "drifts": self.drifts,
            "remembered": [self._summarize_context(context) for context in self.model.contexts],
            "students": [
                [window.student_row_counts[voter] / window.row_count for window in windows]
                for voter in range(voter_count)
            ],
        }

    def _summarize_context(self, context: Any) -> dict[str, Any]:
        source_ranges = [
            [self.get_source_row(start), self.get_source_row(stop - 1) + 1]
            for start, stop in context.seen
            if stop > start
        ]
        return {
            "voter": context.voter,
            "classes": context.classes,
            "apart": [str(shift) for shift in context.apart],
            "rows": sum(stop - start for start, stop in context.seen),
            "seen": source_ranges,
        }


def compare_models(
    evaluators: Sequence[ModelEvaluator],
    train_contexts: Iterable[Iterable[LabelledData]],
    total_rows: int,
    test_contexts: Sequence[Context] = (),
    *,
    boundaries: bool = True,
    task_at_test: bool = False,
    decision: DecisionRule | None = None,
    progress: Callable[[int], object] = lambda row_count: None,
) -> dict[str, Any]:
    """Evaluate the models prequentially on the same batches.

    Parameters
    ----------
    evaluators
        The models to compare.
    train_contexts
        The batches of each context, in order.
    total_rows
        The number of rows in `train_contexts`, which sets the resolution of the curves.
    test_contexts
        The test rows of each context. If given, each model also gets an accuracy matrix, forgetting and transfer.
    boundaries
        Whether `begin_task` is called at every context, or only at the first.
    task_at_test
        Whether a model that accepts `task` receives the task of the test rows.
    decision
        The threshold and positive class for precision and recall.
    progress
        Called after each batch with the number of rows evaluated so far.

    Returns
    -------
    A JSON-serialisable dict with the keys `rows`, `previous_label_accuracy`, `classes`, `contexts` and `models`. An
    undefined score is None.
    """
    rows_per_point = max(MIN_ROWS_PER_POINT, total_rows // CURVE_POINT_COUNT)
    active_evaluators = list(evaluators)
    label_counts: Counter[Any] = Counter()
    context_starts = []
    row_count = 0
    previous_batch_size = 0
    previous_label = None
    repeated_label_count = 0
    for context_index, batches in enumerate(train_contexts):
        context_starts.append(row_count)
        window_start = row_count
        if boundaries or context_index == 0:
            for evaluator in active_evaluators:
                begin_task(evaluator.model)
        for X, y in batches:
            _remove_finished_evaluators(active_evaluators, row_count)
            # A short final batch is added to the previous window.
            if row_count - window_start >= rows_per_point and len(y) >= previous_batch_size:
                window_start = row_count
            _evaluate_shared_batch(active_evaluators, X, y, window_start)
            labels = y.tolist()
            label_counts.update(labels)
            repeated_label_count += sum(map(operator.eq, labels, [previous_label, *labels], strict=False))
            previous_label = labels[-1]
            row_count += len(y)
            previous_batch_size = len(y)
            progress(row_count)
        if test_contexts:
            known_task_count = context_index + 1 if task_at_test else 0
            for evaluator in active_evaluators:
                accuracies = compute_context_accuracies(evaluator.model, test_contexts, known_task_count)
                evaluator.accuracy_matrix.append(accuracies)
    for evaluator in active_evaluators:
        evaluator.learn_pending_batches(is_stream_finished=True)

    result = {
        "rows": row_count,
        "previous_label_accuracy": repeated_label_count / (row_count or math.nan),
        "classes": [{"label": label, "rows": count} for label, count in label_counts.most_common()],
        "contexts": [
            {
                "name": context.name,
                "row": start,
                "source_row": evaluators[0].get_source_row(start),
                "test_rows": len(context),
            }
            for context, start in zip(test_contexts, context_starts, strict=False)
        ],
        "models": [evaluator.build_summary(decision or DecisionRule()) for evaluator in evaluators],
    }
    return _replace_nan_with_none(result)


def _remove_finished_evaluators(active_evaluators: list[ModelEvaluator], row_count: int) -> None:
    """Remove, in place, the evaluators whose `max_rows` is reached, and record the others' accuracies in them."""
    for evaluator in list(active_evaluators):
        if row_count >= evaluator.max_rows:
            active_evaluators.remove(evaluator)
            evaluator.is_stopped = True
            evaluator.other_accuracies_at_stop = {other.name: other.score.accuracy for other in active_evaluators}


def _evaluate_shared_batch(
    evaluators: Sequence[ModelEvaluator], X: pd.DataFrame, y: pd.Series, window_start: int
) -> None:
    """Evaluate every model on a batch. It is decoded once for the library's models, and each is charged that time."""
    start_time = time.perf_counter()
    decoded_rows = Rows.from_input(X)
    decode_seconds = time.perf_counter() - start_time
    for evaluator in evaluators:
        if isinstance(evaluator.model, StreamClassifier):
            evaluator.elapsed_seconds += decode_seconds
            evaluator.evaluate_batch(decoded_rows, y, window_start)
        else:
            evaluator.evaluate_batch(X, y, window_start)


def _replace_nan_with_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nan_with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nan_with_none(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
