"""The metrics that are computed at scrape time, so that no series outlives the state that it describes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from liquid_service.join.health import PROBLEM_MESSAGES, LabelHealth
from liquid_service.monitoring.accumulator import (
    NOVELTY_BUCKETS,
    MetricAccumulator,
    MetricTotals,
    format_display_name,
)
from liquid_service.monitoring.input_sampler import InputComparison
from liquid_service.monitoring.key_overview import KeyOverview
from liquid_service.monitoring.live_data import MAX_DISPLAYED_COLUMNS, compute_probability_metrics
from liquid_service.monitoring.node_status import NodeRole, NodeStatus
from liquid_service.monitoring.recent_rows import ACCURACY_WINDOW_ROWS

if TYPE_CHECKING:
    from liquid_stream import LiquidClassifier, Shift

_SCORE_METRICS = (
    ("liquid_log_loss", "log_loss", "Log loss before learning"),
    ("liquid_baseline_log_loss", "base_log_loss", "Log loss of the base rates"),
    ("liquid_skill_ratio", "skill", "Relative reduction in log loss against the base rates"),
    ("liquid_roc_auc_ratio", "roc_auc", "Area under the ROC curve"),
    ("liquid_pr_auc_ratio", "pr_auc", "Average precision"),
    ("liquid_base_rate_ratio", "base_rate", "Fraction of the positive class"),
    ("liquid_precision_ratio", "precision", "Precision at the threshold"),
    ("liquid_recall_ratio", "positive_recall", "Recall at the threshold"),
)
"""The metric name, the key in `compute_probability_metrics` and the start of the help text of each score."""
_ESTIMATE_METRICS = (
    ("liquid_estimated_accuracy_ratio", "accuracy", "Estimated accuracy"),
    ("liquid_estimated_roc_auc_ratio", "roc_auc", "Estimated area under the ROC curve"),
    ("liquid_estimated_precision_ratio", "precision", "Estimated precision at the threshold"),
    ("liquid_estimated_recall_ratio", "positive_recall", "Estimated recall at the threshold"),
)
"""The same for the results of `PerformanceEstimator`."""


class StateCollector(Collector):
    """Convert the accumulated totals, the node status and the served model into metrics."""

    def __init__(
        self,
        accumulator: MetricAccumulator,
        get_node_status: Callable[[], NodeStatus],
        compare_inputs: Callable[[LiquidClassifier | None], InputComparison],
        compute_estimates: Callable[[LiquidClassifier | None], dict[str, Any]],
    ) -> None:
        self._accumulator = accumulator
        self._get_node_status = get_node_status
        self._compare_inputs = compare_inputs
        self._compute_estimates = compute_estimates

    def collect(self) -> Iterable[Metric]:
        totals = self._accumulator.get_totals()
        status = self._get_node_status()
        families = [
            *_collect_traffic_metrics(totals, status),
            *_collect_process_metrics(status),
            *_collect_estimates(self._compute_estimates(status.model)),
            _create_shift_metric(
                "liquid_column_shift", "in the unlabelled rows", self._compare_inputs(status.model).shifts
            ),
        ]
        # Followers have older copies of the same state. Exporting it there would report each guru several times.
        if status.role == "trainer":
            families += _collect_training_metrics(totals, status)
            if key_overview := status.get_key_overview():
                families += _collect_key_metrics(key_overview)
            elif status.model is not None:
                families += _collect_voter_metrics(status.model)
        return [family for family in families if family.samples]


def _create_metric(name: str, help_text: str, values: Mapping[Any, Any] | float | None, *label_names: str) -> Metric:
    """Create a counter if `name` ends in `_total`, and otherwise a gauge.

    `values` is a single value, or a mapping from a label value or a tuple of label values to a value. None and NaN
    produce no series.
    """
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(name, help_text, labels=label_names)
    values_by_key = values if isinstance(values, Mapping) else {(): values}
    for key, value in values_by_key.items():
        if value is not None and not math.isnan(value):
            label_values = key if isinstance(key, tuple) else (key,)
            family.add_metric([str(label_value) for label_value in label_values], float(value))
    return family


def _create_shift_metric(name: str, help_suffix: str, shifts: Sequence[Shift]) -> Metric:
    effect_sizes = {
        (format_display_name(shift.column), shift.how): shift.size for shift in shifts[:MAX_DISPLAYED_COLUMNS]
    }
    help_text = f"Effect size of each column that shifted {help_suffix}."
    return _create_metric(name, help_text, effect_sizes, "column", "how")


def _collect_estimates(estimates: dict[str, Any]) -> Iterator[Metric]:
    for metric_name, score_name, help_text in _ESTIMATE_METRICS:
        yield _create_metric(metric_name, f"{help_text}, over the recent unlabelled rows.", estimates.get(score_name))
    yield _create_metric("liquid_estimated_rows", "Unlabelled rows in the window of the estimates.", estimates["rows"])


def _collect_traffic_metrics(totals: MetricTotals, status: NodeStatus) -> Iterator[Metric]:
    yield _create_metric("liquid_learned_rows_total", "Rows learned by this process.", totals.learned_row_count)
    yield _create_metric(
        "liquid_predicted_rows_total", "Unlabelled rows predicted by this process.", totals.predicted_row_count
    )
    yield _create_metric(
        "liquid_scored_rows_total", "Labelled rows scored before learning.", totals.scored_counts, "class"
    )
    yield _create_metric(
        "liquid_correct_rows_total", "Scored rows that were predicted correctly.", totals.correct_counts, "class"
    )
    yield _create_metric(
        "liquid_missing_values_total",
        "Missing values in the columns that are normally present.",
        totals.missing_counts,
        "column",
    )
    voter_count = 0 if status.model is None else len(status.model.weights)
    row_counts_by_role = {"student": totals.student_row_counts, "expert": totals.expert_share_sums}
    guru_row_counts = {
        (voter, role): row_counts.get(voter, 0)
        for role, row_counts in row_counts_by_role.items()
        for voter in range(voter_count)
    }
    yield _create_metric(
        "liquid_guru_rows_total",
        "Rows that arrived while a voter was a student, and the sum of its prediction shares as an expert.",
        guru_row_counts,
        "voter",
        "role",
    )
    cumulative_counts = list(accumulate(totals.novelty_counts))
    yield HistogramMetricFamily(
        "liquid_novelty_ratio",
        "Novelty of unlabelled rows, from 0 to 1.",
        buckets=[*zip(map(str, NOVELTY_BUCKETS), cumulative_counts, strict=True), ("+Inf", cumulative_counts[-1])],
        sum_value=totals.novelty_sum,
    )


def _collect_process_metrics(status: NodeStatus) -> Iterator[Metric]:
    role_flags = {role: role == status.role for role in get_args(NodeRole)}
    yield _create_metric("liquid_role", "1 for the current role of this process.", role_flags, "role")
    yield _create_metric("liquid_log_up", "1 while the log is available.", status.is_log_available)
    yield _create_metric(
        "liquid_snapshot_timestamp_seconds", "Creation time of the newest snapshot.", status.snapshot_time
    )
    yield _create_metric(
        "liquid_staleness_seconds",
        "Time since a follower last confirmed that its model was current.",
        status.staleness_seconds,
    )
    model = status.model
    if model is not None:
        yield _create_metric("liquid_model_version", "Version of the served model.", status.model_version)
        yield _create_metric("liquid_model_rows", "Rows that the served model has learned.", status.rows_learned)
        yield _create_metric("liquid_model_classes", "Number of classes of the served model.", len(model.labels))
        yield _create_metric("liquid_model_features", "Number of features of the served model.", len(model.features))


def _collect_training_metrics(totals: MetricTotals, status: NodeStatus) -> Iterator[Metric]:
    window_text = f"over the last {ACCURACY_WINDOW_ROWS} scored rows"
    yield _create_metric("liquid_accuracy_ratio", f"Accuracy before learning, {window_text}.", totals.accuracy)
    yield _create_metric(
        "liquid_baseline_accuracy_ratio", f"Fraction of the majority class, {window_text}.", totals.baseline_accuracy
    )
    scores = compute_probability_metrics(totals, status.model)
    for metric_name, score_name, help_text in _SCORE_METRICS:
        yield _create_metric(metric_name, f"{help_text}, over the recent scored rows.", scores.get(score_name))
    window_sizes = {"accuracy": totals.accuracy_row_count, "probability": scores.get("rows", 0)}
    yield _create_metric("liquid_window_rows", "Labelled rows in the window of each score.", window_sizes, "score")
    if status.model and status.model.drifts:
        yield _create_shift_metric("liquid_drift_shift", "at the last drift", status.model.drift_reasons[-1].moved)
    yield _create_metric("liquid_lag_messages", "Messages in the log that are not yet read.", status.lag, "partition")
    yield _create_metric(
        "liquid_waiting_rows", "Served rows that are waiting for a late label.", status.join_counts["waiting"]
    )
    yield _create_metric(
        "liquid_immature_rows", "Labelled rows that are not yet learned.", status.join_counts["labelled"]
    )
    if status.label_health:
        yield from _collect_label_health(status.label_health)


def _collect_label_health(health: LabelHealth) -> Iterator[Metric]:
    delays = {
        (format_display_name(delay.label), statistic): seconds
        for delay in health.delays
        for statistic, seconds in (("median", delay.median_seconds), ("p99", delay.p99_seconds))
    }
    problem_flags = {problem: problem in health.problems for problem in PROBLEM_MESSAGES}
    yield _create_metric(
        "liquid_label_delay_seconds", "Event time from a row to its label.", delays, "class", "statistic"
    )
    yield _create_metric("liquid_maturity_seconds", "Age at which a row is mature.", health.maturity_seconds)
    yield _create_metric(
        "liquid_labelled_ratio", "Fraction of recent mature rows that received a label.", health.labelled_share
    )
    yield _create_metric("liquid_label_silence_seconds", "Event time since the last label.", health.seconds_since_label)
    yield _create_metric("liquid_label_problem", "1 while the labels have this problem.", problem_flags, "problem")


def _collect_key_metrics(overview: KeyOverview) -> Iterator[Metric]:
    yield _create_metric("liquid_keys", "Keys that have a model.", overview.key_count)
    yield _create_metric("liquid_max_keys", "The setting max_keys.", overview.max_keys)
    yield _create_metric("liquid_drifting_keys", "Keys with a recent drift.", overview.drifting_count)
    yield _create_metric(
        "liquid_keys_by_source", "Keys by the source with the largest weight.", overview.source_counts, "source"
    )
    rankings = (
        ("liquid_key_accuracy_ratio", "Recent accuracy of the least accurate keys.", overview.worst),
        ("liquid_key_drift_age_rows", "Rows since the drift of the keys that drifted last.", overview.drifting),
        (
            "liquid_key_delegated_ratio",
            "Weight of the shared model in the keys that delegate most.",
            overview.delegating,
        ),
    )
    for name, help_text, values_by_key in rankings:
        values = {format_display_name(key): value for key, value in values_by_key.items()}
        yield _create_metric(name, help_text, values, "key")


def _collect_voter_metrics(model: LiquidClassifier) -> Iterator[Metric]:
    graphs_by_role = {
        "student": (model.students, model.student_weights, model.student_delegations),
        "expert": (model.experts, model.weights, model.delegations),
    }
    guru_flags = {}
    guru_weights = {}
    edges = {}
    for role, (gurus, weights, delegates) in graphs_by_role.items():
        for voter, delegate in enumerate(delegates):
            guru_flags[voter, role] = voter in gurus
            guru_weights[voter, role] = weights[voter]
            if delegate != voter:
                edges[voter, delegate, role] = 1
    yield _create_metric("liquid_guru", "1 while a voter is a student or an expert.", guru_flags, "voter", "role")
    yield _create_metric(
        "liquid_guru_weight", "Votes that a voter holds, including its own.", guru_weights, "voter", "role"
    )
    yield _create_metric(
        "liquid_delegation", "1 for each edge of the delegation graph.", edges, "voter", "delegate", "role"
    )
    yield _create_metric("liquid_voter_score_ratio", "A voter's recent score.", dict(enumerate(model.scores)), "voter")
    yield _create_metric(
        "liquid_voter_trend", "Slope of a voter's recent scores.", dict(enumerate(model.trends)), "voter"
    )
    yield _create_metric(
        "liquid_learner_weight", "A learner's share of the student's predictions.", model.learner_weights, "learner"
    )
    row_counts = {voter: sum(class_counts.values()) for voter, class_counts in enumerate(model.learned)}
    yield _create_metric("liquid_voter_rows", "Rows that a voter has learned.", row_counts, "voter")
