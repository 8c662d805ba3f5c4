"""Record the events of the trainer and the API, and render them for /metrics and /live.json."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.exposition import choose_encoder
from pydantic_core import to_json

from liquid_service.errors import RejectionCode
from liquid_service.monitoring.accumulator import MetricAccumulator, MetricTotals
from liquid_service.monitoring.collector import StateCollector
from liquid_service.monitoring.history import MIN_INTERVAL_SECONDS, LifecycleEvent, MetricHistory
from liquid_service.monitoring.input_sampler import InputComparison, InputSampler
from liquid_service.monitoring.live_data import build_live_data, compute_recent_scores
from liquid_service.monitoring.node_status import NodeStatus
from liquid_service.monitoring.recent_rows import RecentRows
from liquid_service.monitoring.reports import PredictionReport, StepReport

if TYPE_CHECKING:
    from liquid_stream import Drift, LiquidClassifier

LATE_LABEL_OUTCOMES = ("joined", "defaulted", "corrected", "duplicate", "unknown", "expired", "evicted", "premature")
_DURATION_BUCKETS_SECONDS = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10,
)  # fmt: skip
_BROWSER_REJECTION_CODES = ("unauthorized", "not_found")
"""The rejections that opening the live page or a mistyped URL can cause. The live page does not count them."""


class Monitor:
    """The metrics and the history of one process.

    The `record_*` methods are thread-safe, and defer most of the computation until the metrics are read.

    Parameters
    ----------
    registry
        The registry to which the metrics are added.
    get_node_status
        Called on every read. It must not block.

    Attributes
    ----------
    snapshot_error
        The reason that the last snapshot could not be written to disk, or None.
    """

    def __init__(self, registry: CollectorRegistry, get_node_status: Callable[[], NodeStatus]) -> None:
        self.snapshot_error: str | None = None
        self._registry = registry
        self._get_node_status = get_node_status
        self._accumulator = MetricAccumulator()
        self._input_sampler = InputSampler()
        self._history_lock = threading.Lock()
        self._history = MetricHistory(time.time(), self._accumulator.get_totals())
        self._last_drifts: list[Drift] = []
        self._stop_event = threading.Event()
        self._sampling_thread = threading.Thread(target=self._run_sampling_loop, name="history", daemon=True)

        disable_created_metrics()  # they would double the number of series
        registry.register(
            StateCollector(self._accumulator, get_node_status, self.compare_inputs, self.compute_estimates)
        )
        ProcessCollector(registry=registry)
        self._step_duration_histogram = self._create_histogram(
            "liquid_step_duration_seconds", "Time to score and learn one batch."
        )
        self._request_duration_histogram = self._create_histogram(
            "liquid_http_request_duration_seconds", "Time to handle an HTTP request.", "route"
        )
        self._snapshot_duration_histogram = self._create_histogram(
            "liquid_snapshot_duration_seconds", "Time to save a snapshot."
        )
        self._snapshot_bytes_counter = self._create_counter(
            "liquid_snapshot_bytes_total", "Total size of the saved snapshots."
        )
        self._request_counter = self._create_counter(
            "liquid_http_requests_total", "HTTP requests handled.", route=(), code=()
        )
        self._drift_counter = self._create_counter(
            "liquid_drifts_total", "Drifts detected in the stream.", kind=("new", "recalled")
        )
        self._rejection_counter = self._create_counter(
            "liquid_rejected_total",
            "Messages and requests rejected.",
            source=("log", "http", "predict_topic"),
            reason=get_args(RejectionCode),
        )
        self._duplicate_counter = self._create_counter(
            "liquid_duplicate_messages_total", "Messages skipped because of a repeated idempotency key."
        )
        self._rollback_counter = self._create_counter("liquid_rollbacks_total", "Rollbacks to an earlier snapshot.")
        self._snapshot_counter = self._create_counter(
            "liquid_snapshots_total", "Snapshots by outcome.", outcome=("saved", "loaded", "failed", "damaged")
        )
        self._late_label_counter = self._create_counter(
            "liquid_late_labels_total",
            "Late labels, and rows that stopped waiting for one, by outcome.",
            outcome=LATE_LABEL_OUTCOMES,
        )

    def _create_counter(self, name: str, help_text: str, **values_by_label: Sequence[str]) -> Counter:
        """Register a counter with a series at zero for every combination of the label values.

        Without that, Prometheus would not see the first increment of a series as an increase.
        """
        counter = Counter(name, help_text, list(values_by_label), registry=self._registry)
        if values_by_label:
            for label_values in product(*values_by_label.values()):
                counter.labels(*label_values)
        return counter

    def _create_histogram(self, name: str, help_text: str, *label_names: str) -> Histogram:
        return Histogram(name, help_text, label_names, buckets=_DURATION_BUCKETS_SECONDS, registry=self._registry)

    def start(self) -> None:
        """Start the thread that samples the history and profiles the unlabelled rows."""
        self._sampling_thread.start()

    def stop(self) -> None:
        self._stop_event.set()

    def _run_sampling_loop(self) -> None:
        while not self._stop_event.wait(MIN_INTERVAL_SECONDS):
            self._update_history()
            model = self._get_node_status().model
            if model:
                self._input_sampler.update_sample(model)

    def _update_history(self) -> None:
        """Add a sample to the history."""
        model = self._get_node_status().model
        with self._history_lock:
            totals = self._accumulator.get_totals()
            recent_scores = self._compute_recent_scores(totals, model)
            estimates = self._compute_estimates(recent_scores, model)
            self._history.add_sample(time.time(), totals, recent_scores, estimates.get("accuracy"))

    def serialize_history(self) -> bytes:
        """Update the history and serialize it for a snapshot."""
        self._update_history()
        return self._history.to_bytes(self._accumulator.export_recent_rows())

    def has_unsaved_history(self) -> bool:
        """Return whether the last snapshot lacks any of this process's rows. HTTP predictions trigger no snapshot."""
        self._update_history()
        return self._history.has_unsaved_points

    def load_history_as_follower(self, serialized_history: bytes) -> None:
        """Display the history of the trainer's snapshot, without extending it."""
        self._accumulator.replace_recent_rows(RecentRows())
        self._history.load_as_follower(serialized_history)

    def load_history_as_trainer(self, serialized_history: bytes, event: LifecycleEvent | None = None) -> None:
        """Continue the history and the scores of the snapshot from which this process resumes training."""
        self._update_history()
        with self._history_lock:
            saved_rows = self._history.load_as_trainer(serialized_history, time.time(), event)
            self._accumulator.replace_recent_rows(RecentRows.from_saved(saved_rows))

    def record_report(self, report: StepReport | PredictionReport) -> None:
        if isinstance(report, PredictionReport):
            self._record_prediction(report)
        else:
            self._record_step(report)

    def _record_prediction(self, report: PredictionReport) -> None:
        self._input_sampler.add_report(report)
        self._accumulator.record_verdict(report.verdict)
        self._accumulator.record_predictions(report.verdict.experts, report.verdict.novelty)
        self._accumulator.record_missing_values(report.verdict.missing)

    def _record_step(self, report: StepReport) -> None:
        for drift in report.drifts:
            # Only the last drift is certain to be new. The previous report may have included the others.
            if drift is report.drifts[-1] or drift not in self._last_drifts:
                self._drift_counter.labels(drift.kind).inc()
                self._history.add_drift(time.time(), drift)
        if report.drifts:
            self._last_drifts = report.drifts
        self._accumulator.record_scored_rows(
            report.y, report.predictions, report.expert_shares, report.students, report.true_probabilities
        )
        if report.seconds is not None:
            self._accumulator.record_missing_values(report.missing_counts)
            self._step_duration_histogram.observe(report.seconds)

    def record_counts(self, counts: Mapping[str, int]) -> None:
        """Count the outcomes of the label join and the skipped retries. Other keys are ignored."""
        for name, count in counts.items():
            if name in LATE_LABEL_OUTCOMES:
                self._late_label_counter.labels(name).inc(count)
            elif name == "retries":
                self._duplicate_counter.inc(count)

    def record_request(self, route: str, status_code: int, duration_seconds: float) -> None:
        """Record an HTTP request. `route` must be a path template, to bound the number of series."""
        self._request_counter.labels(route, status_code).inc()
        self._request_duration_histogram.labels(route).observe(duration_seconds)

    def record_rejection(self, reason: RejectionCode, source: str = "log") -> None:
        self._rejection_counter.labels(source, reason).inc()

    def record_snapshot(self, outcome: str, duration_seconds: float = 0.0, size_bytes: int = 0) -> None:
        self._snapshot_counter.labels(outcome).inc()
        if outcome == "saved":
            self._snapshot_duration_histogram.observe(duration_seconds)
            self._snapshot_bytes_counter.inc(size_bytes)

    def record_rollback(self, serialized_history: bytes) -> None:
        """Count a rollback, and continue from the history of the restored snapshot."""
        self._rollback_counter.inc()
        self._input_sampler = InputSampler()
        self._accumulator.reset_estimates()
        self.load_history_as_trainer(serialized_history, "rollback")

    def get_recent_scores(self) -> dict[str, Any]:
        """Return the scores of this process's recent rows or, if it has none, those stored in the snapshot."""
        return self._compute_recent_scores(self._accumulator.get_totals(), self._get_node_status().model)

    def _compute_recent_scores(self, totals: MetricTotals, model: LiquidClassifier | None) -> dict[str, Any]:
        return compute_recent_scores(totals, model) or self._history.recent_scores

    def compute_estimates(self, model: LiquidClassifier | None) -> dict[str, Any]:
        """Estimate the scores of this process's recent unlabelled rows, at the threshold of `model`."""
        return self._compute_estimates(self._compute_recent_scores(self._accumulator.get_totals(), model), model)

    def _compute_estimates(self, recent_scores: dict[str, Any], model: LiquidClassifier | None) -> dict[str, Any]:
        """Use the positive class of `recent_scores`, so that the estimated and the realised scores are comparable."""
        if model is None:
            return {"rows": 0}
        return self._accumulator.compute_estimates(model.threshold, recent_scores.get("positive", model.positive))

    def compare_inputs(self, model: LiquidClassifier | None) -> InputComparison:
        """Find the columns in which this process's recent unlabelled rows differ from the training data of `model`."""
        return self._input_sampler.compare_inputs(model)

    def render_metrics(self, accept_header: str) -> tuple[bytes, str]:
        """Return the body and content type of /metrics, in the format that `accept_header` selects."""
        encode_metrics, content_type = choose_encoder(accept_header)
        return encode_metrics(self._registry), content_type

    def render_live_data(self) -> bytes:
        """Return the body of /live.json."""
        rejection_count = sum(
            int(sample.value)
            for family in self._rejection_counter.collect()
            for sample in family.samples
            if sample.labels["reason"] not in _BROWSER_REJECTION_CODES
        )
        self._update_history()
        status = self._get_node_status()
        totals = self._accumulator.get_totals()
        recent_scores = self._compute_recent_scores(totals, status.model)
        live_data = build_live_data(time.time(), status, self._history, self.compare_inputs(status.model))
        live_data["figures"] = recent_scores
        live_data["estimates"] = self._compute_estimates(recent_scores, status.model)
        live_data["rejected"] = rejection_count
        live_data["rows_predicted"] = totals.predicted_row_count
        return to_json(live_data, inf_nan_mode="null")
