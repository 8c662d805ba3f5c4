"""Compare two models on the rows that both have scored.

The test is that of Diebold and Mariano (1995) on the paired differences of the losses. Those are autocorrelated, so the
variance of their mean is estimated by batch means, with a small fixed number of batches (Schmeiser, 1982).
"""

from collections import Counter
from typing import Literal

import msgspec
import numpy as np
from scipy.special import stdtrit

from liquid_service.state.score_log import RowIdentity, RowScore

CONFIDENCE = 0.95
BATCH_COUNT = 10
MIN_ROWS = 500
MIN_MINORITY_ROWS = 50
"""With fewer rows outside the most frequent class, the batch means are too skewed for Student's t distribution."""

Conclusion = Literal["challenger_better", "champion_better", "insufficient_evidence"]


class MetricComparison(msgspec.Struct):
    """`difference` is the challenger's mean minus the champion's. Its `interval` is null if the rows are too few."""

    champion: float
    challenger: float
    difference: float
    interval: tuple[float, float] | None


class Comparison(msgspec.Struct):
    """The conclusion rests on the log loss, and `reason` explains it. The metrics are null without common rows."""

    rows: int
    confidence: float
    conclusion: Conclusion
    reason: str
    log_loss: MetricComparison | None = None
    accuracy: MetricComparison | None = None


def compute_mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return a confidence interval for the mean of a stationary series of shape (n_rows,)."""
    batch_means = [batch.mean() for batch in np.array_split(values, BATCH_COUNT)]
    standard_error = np.std(batch_means, ddof=1) / np.sqrt(BATCH_COUNT)
    half_width = stdtrit(BATCH_COUNT - 1, (1 + CONFIDENCE) / 2) * standard_error
    return float(values.mean() - half_width), float(values.mean() + half_width)


def compare_scores(
    champion: dict[RowIdentity, RowScore], challenger: dict[RowIdentity, RowScore], max_rows: int
) -> Comparison:
    """Compare the newest `max_rows` rows that are in both results of `ScoreLog.list_scores`."""
    rows = [row for row in champion if row in challenger][-max_rows:]
    if not rows:
        return Comparison(0, CONFIDENCE, "insufficient_evidence", "the two models have scored no row in common")
    shortage = _describe_shortage(rows)
    champion_scores = np.array([champion[row] for row in rows], float)
    challenger_scores = np.array([challenger[row] for row in rows], float)
    log_loss, accuracy = (
        _compare_metric(champion_values, challenger_values, has_interval=shortage is None)
        for champion_values, challenger_values in zip(champion_scores.T, challenger_scores.T, strict=True)
    )
    conclusion: Conclusion = "insufficient_evidence"
    reason = shortage or "the confidence interval of the difference in log loss includes 0"
    if log_loss.interval and log_loss.interval[1] < 0:
        conclusion = "challenger_better"
        reason = "its log loss is lower over the whole confidence interval"
    elif log_loss.interval and log_loss.interval[0] > 0:
        conclusion = "champion_better"
        reason = "its log loss is lower over the whole confidence interval"
    return Comparison(len(rows), CONFIDENCE, conclusion, reason, log_loss, accuracy)


def _describe_shortage(rows: list[RowIdentity]) -> str | None:
    """Return why `rows` are too few for a confidence interval, or None if they are enough."""
    if len(rows) < MIN_ROWS:
        return f"a confidence interval needs {MIN_ROWS} common rows, and there are {len(rows)}"
    minority_count = len(rows) - max(Counter(row.class_checksum for row in rows).values())
    if minority_count < MIN_MINORITY_ROWS:
        return (
            f"a confidence interval needs {MIN_MINORITY_ROWS} rows outside the most frequent class, "
            f"and there are {minority_count}"
        )
    return None


def _compare_metric(champion: np.ndarray, challenger: np.ndarray, has_interval: bool) -> MetricComparison:
    differences = challenger - champion
    interval = compute_mean_interval(differences) if has_interval else None
    return MetricComparison(float(champion.mean()), float(challenger.mean()), float(differences.mean()), interval)
