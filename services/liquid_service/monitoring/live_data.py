"""Build the document of /live.json, and the parts that /status shares with it."""

from collections import Counter
from collections.abc import Container, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from liquid_service.monitoring.accumulator import ClassCounts, MetricTotals, format_display_name
from liquid_service.monitoring.history import MetricHistory
from liquid_service.monitoring.input_sampler import MIN_SAMPLE_ROWS, InputComparison
from liquid_service.monitoring.key_overview import KeyOverview
from liquid_service.monitoring.node_status import NodeStatus
from liquid_stream.explanations.context_tracker import MIN_COMPARISON_ROWS
from liquid_stream.probability_scores import select_scalar_scores

if TYPE_CHECKING:
    from liquid_stream import ColumnProblem, LiquidClassifier, Shift

MAX_DISPLAYED_CLASSES = 12
MAX_DISPLAYED_COLUMNS = 20
_MAX_NAME_LENGTH = 300
_MAX_REASON_LENGTH = 2000


def compute_recent_scores(totals: MetricTotals, model: LiquidClassifier | None) -> dict[str, Any]:
    """Compute the scores of the recent rows, with the classes by ascending recall. Empty if no row was scored."""
    if not totals.recent_class_counts:
        return {}

    def get_sort_key(item: tuple[Hashable, ClassCounts]) -> tuple[float, int]:
        _, counts = item
        return counts.correct_count / counts.row_count, -counts.row_count

    recall = [
        {"class": format_display_name(label, _MAX_NAME_LENGTH), "right": counts.correct_count, "rows": counts.row_count}
        for label, counts in sorted(totals.recent_class_counts.items(), key=get_sort_key)
    ]
    return {
        "accuracy": totals.accuracy,
        "accuracy_rows": totals.accuracy_row_count,
        "baseline": totals.baseline_accuracy,
        "recall": recall,
        **compute_probability_metrics(totals, model),
    }


def compute_probability_metrics(totals: MetricTotals, model: LiquidClassifier | None) -> dict[str, Any]:
    """Compute the scalar probability scores that are not NaN, and under "rows" the size of their window."""
    decision_rule = model.decision_rule if model else None
    is_binary = model is not None and len(model.labels) == 2
    scores = totals.probability_scores.compute_scores(decision_rule, include_binary=is_binary)
    defined_scores = select_scalar_scores(scores)
    if not defined_scores:
        return {}
    return defined_scores | {"rows": totals.probability_scores.class_counts.total()}


def serialize_drifts(model: LiquidClassifier) -> list[dict[str, Any]]:
    return [
        {
            **drift._asdict(),
            "reason": format_display_name(str(reason), _MAX_REASON_LENGTH),
            "moved": serialize_shifts(reason.moved),
        }
        for drift, reason in zip(model.drifts, model.drift_reasons, strict=True)
    ]


def serialize_contexts(model: LiquidClassifier) -> list[dict[str, Any]]:
    return [
        {"voter": context.voter, "seen": context.seen, "apart": serialize_shifts(context.apart)}
        for context in model.contexts
    ]


def serialize_shifts(shifts: Iterable[Shift]) -> list[dict[str, Any]]:
    return [{**shift._asdict(), "column": format_display_name(shift.column, _MAX_NAME_LENGTH)} for shift in shifts]


def serialize_column_problems(problems: Iterable[ColumnProblem]) -> list[dict[str, str]]:
    return [
        {**problem._asdict(), "column": format_display_name(problem.column, _MAX_NAME_LENGTH)} for problem in problems
    ]


def build_live_data(now: float, status: NodeStatus, history: MetricHistory, inputs: InputComparison) -> dict[str, Any]:
    """Build the data that the live page displays. An unknown value is None or NaN."""
    model = status.model
    voters = _serialize_voters(model) if model else []
    history_data = history.to_dict(len(voters))
    drift_times_by_row = {drift["row"]: drift["time"] for drift in history_data["drifts"]}
    drifts = serialize_drifts(model) if model else []
    column_problems = model.column_problems if model else []
    return history_data | {
        "time": now,
        "role": status.role,
        "version": status.model_version,
        "log_up": status.is_log_available,
        "trouble": status.error_message,
        "lag": sum(status.lag.values()) if status.lag else None,
        "staleness": status.staleness_seconds,
        "snapshot_time": status.snapshot_time,
        "rows_learned": status.rows_learned,
        "keys": _serialize_keys(status.get_key_overview()),
        "rates": {name: history.compute_rate(name, now) for name in ("scored", "predicted")},
        "drift_counts": model.drift_counts if model else {"new": 0, "recalled": 0},
        "drifts": [drift | {"time": drift_times_by_row.get(drift["row"])} for drift in drifts],
        "contexts": serialize_contexts(model) if model else [],
        "shifts": serialize_shifts(inputs.shifts[:MAX_DISPLAYED_COLUMNS]),
        "more_shifts": len(inputs.shifts[MAX_DISPLAYED_COLUMNS:]),
        "sampled_rows": inputs.row_count,
        "min_sampled_rows": MIN_SAMPLE_ROWS,
        "min_context_rows": MIN_COMPARISON_ROWS,
        "column_problems": serialize_column_problems(column_problems[:MAX_DISPLAYED_COLUMNS]),
        "more_column_problems": len(column_problems[MAX_DISPLAYED_COLUMNS:]),
        "voters": voters,
        "late_labels": status.join_counts,
        "label_health": msgspec.to_builtins(status.label_health),
    }


def _serialize_keys(overview: KeyOverview | None) -> dict[str, Any] | None:
    """Return the overview with each ranking as a list of pairs, since JavaScript reorders numeric object keys."""
    if overview is None:
        return None
    fields = overview._asdict()
    for name in "worst", "drifting", "delegating":
        fields[name] = [(format_display_name(key, _MAX_NAME_LENGTH), value) for key, value in fields[name].items()]
    return fields


def _serialize_voters(model: LiquidClassifier) -> list[dict[str, Any]]:
    student_nodes = _serialize_graph(model.students, model.student_delegations, model.student_weights)
    expert_nodes = _serialize_graph(model.experts, model.delegations, model.weights)
    return [
        {
            "student": student_node,
            "expert": expert_node,
            "score": float(score),
            "trend": float(trend),
            "rows": sum(class_counts.values()),
            "known": len(class_counts),
            "classes": [
                (format_display_name(label, _MAX_NAME_LENGTH), row_count)
                for label, row_count in Counter(class_counts).most_common(MAX_DISPLAYED_CLASSES)
            ],
        }
        for student_node, expert_node, score, trend, class_counts in zip(
            student_nodes, expert_nodes, model.scores, model.trends, model.learned, strict=True
        )
    ]


def _serialize_graph(gurus: Container[int], delegates: Iterable[int], weights: Iterable[float]) -> list[dict[str, Any]]:
    """Return each voter's node in one delegation graph."""
    return [
        {"guru": voter in gurus, "delegate": int(delegate), "weight": float(weight)}
        for voter, (delegate, weight) in enumerate(zip(delegates, weights, strict=True))
    ]
