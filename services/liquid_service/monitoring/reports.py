"""The events from which the metrics of predictions and training are computed."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from liquid_stream import Drift, LiquidClassifier, Rows, Verdict
from liquid_stream.probability_scores import get_true_class_probabilities


class PredictionReport(NamedTuple):
    """Unlabelled `rows` were predicted. They are None if there is no single model to compare their columns with."""

    verdict: Verdict
    rows: Rows | None


class StepReport(NamedTuple):
    """Labelled rows were scored. It holds no reference to the model.

    Attributes
    ----------
    y, predictions
        The labels and the predictions that are scored, of length n_rows.
    expert_shares
        Each voter's share of each prediction, of shape (n_rows, n_voters).
    true_probabilities
        The predicted probability of each row's true class, of shape (n_rows,). NaN if the model had no classes.
    students
        The voters that learned the rows, or None if they were only observed.
    drifts
        The drifts that may have been detected in this step.
    missing_counts
        The number of missing values, by column.
    seconds
        The step's duration, or None for a provisional model, whose step will be repeated.
    """

    y: Sequence[Hashable]
    predictions: Sequence[Hashable]
    expert_shares: np.ndarray
    true_probabilities: np.ndarray
    students: set[int] | None
    drifts: list[Drift]
    missing_counts: Mapping[Hashable, int]
    seconds: float | None

    @classmethod
    def from_step(
        cls,
        model: LiquidClassifier,
        y: Sequence[Hashable],
        verdict: Verdict,
        seconds: float | None,
        observe: bool = False,
        served_predictions: Sequence[Hashable] | None = None,
        served_probabilities: Sequence[Sequence[float] | None] = (),
        is_unscored: list[bool] | None = None,
    ) -> Self:
        """Describe the step that `model` has just taken, before which it predicted `verdict`.

        For rows whose label came later, the served predictions and probabilities are scored where they are known.
        Only the rows marked in `is_unscored` are included, by default all.
        """
        drifts = []
        if model.drift_detected and seconds is not None:
            *earlier_drifts, last_drift = model.drifts
            first_row = model.rows_learned - (0 if observe else len(y))
            drifts = [*(drift for drift in earlier_drifts if drift.row >= first_row), last_drift]
        predictions = verdict.predictions if served_predictions is None else served_predictions
        expert_shares = verdict.experts
        true_probabilities = _get_true_probabilities(y, verdict, served_probabilities)
        if is_unscored is not None and not all(is_unscored):
            y = list(compress(y, is_unscored))
            predictions = list(compress(predictions, is_unscored))
            expert_shares = expert_shares[is_unscored]
            true_probabilities = true_probabilities[is_unscored]
        students = None if observe else {*model.students, *(drift.voter for drift in drifts)}
        return cls(y, predictions, expert_shares, true_probabilities, students, drifts, verdict.missing, seconds)

    @classmethod
    def from_verdict(
        cls,
        y: Sequence[Hashable],
        verdict: Verdict,
        predictions: Sequence[Hashable],
        served_probabilities: Sequence[Sequence[float] | None],
    ) -> Self:
        """Describe rows that were learned, without the model's students and drifts, and without a duration."""
        true_probabilities = _get_true_probabilities(y, verdict, served_probabilities)
        return cls(y, predictions, verdict.experts, true_probabilities, set(), [], verdict.missing, None)

    @classmethod
    def concatenate_reports(cls, reports: Sequence[Self], seconds: float) -> Self:
        """Combine results of `from_verdict` into the report of one step that took `seconds`."""
        missing_counts: Counter[Hashable] = Counter()
        for report in reports:
            missing_counts.update(report.missing_counts)
        return cls(
            y=[label for report in reports for label in report.y],
            predictions=[prediction for report in reports for prediction in report.predictions],
            expert_shares=np.concatenate([report.expert_shares for report in reports]),
            true_probabilities=np.concatenate([report.true_probabilities for report in reports]),
            students=set(),
            drifts=[],
            missing_counts=missing_counts,
            seconds=seconds,
        )


def _get_true_probabilities(
    y: Sequence[Hashable], verdict: Verdict, served_probabilities: Sequence[Sequence[float] | None]
) -> np.ndarray:
    if not verdict.labels:
        return np.full(len(y), np.nan)
    true_probabilities = get_true_class_probabilities(y, verdict.labels, verdict.probabilities)
    for row_index, probabilities in enumerate(served_probabilities):
        if probabilities:  # shorter than `verdict.labels` if classes were added after the row was served
            probability_by_label = dict(zip(verdict.labels, probabilities, strict=False))
            true_probabilities[row_index] = probability_by_label.get(y[row_index], 0)
    return true_probabilities
