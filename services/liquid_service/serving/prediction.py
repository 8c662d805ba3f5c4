"""The prediction logic that all transports share."""

import copy
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.join.aggregation import SERVED_AGGREGATES_FIELD, pack_served_aggregates
from liquid_service.messages import LateLabels, MessageFields, TrainingBatch, schemas
from liquid_service.monitoring.reports import PredictionReport
from liquid_service.node import Node
from liquid_service.state.trainer_state import ServingView
from liquid_stream import LiquidClassifier, Rows, Verdict, WindowAggregates
from liquid_stream.aggregates.events import BatchSource
from liquid_stream.aggregates.frames import append_to_batch

_MAX_PROBABILITIES = 1_000_000
_MIN_EXPERT_SHARE = 0.001
_MAX_EXPLAINED_VALUES = 50_000
_DEFAULT_REASON_COUNT = 5
_DEFAULT_OPTIONS = schemas.PredictRequest()


class Prediction(NamedTuple):
    """The verdict for a request, each row's served aggregates if it has any, and the reasons if they were requested."""

    verdict: Verdict
    served_aggregates: list[bytes]
    reasons: list[list[schemas.Reason]] | None


class PredictionService:
    """Predict with the model that a node currently serves, and record the metrics."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def predict_rows(self, rows: Rows) -> tuple[Verdict, int]:
        """Return the verdict and the model version of the node's current view."""
        view = self._node.require_view()
        extended_rows, _ = add_aggregates(view.aggregates, rows, are_events=False)
        return self._compute_verdict(extended_rows, view), view.version

    def _compute_verdict(self, rows: Rows, view: ServingView) -> Verdict:
        self._node.controls.cpu_throttle.record_request()
        check_response_size(len(rows), len(view.model.labels))
        verdict = view.model.explain_many(rows)
        self._node.monitor.record_report(PredictionReport(verdict, rows))
        return verdict

    def _predict_request(
        self, view: ServingView, request: MessageFields, options: schemas.PredictRequest
    ) -> Prediction:
        assert request.rows is not None
        rows, served_aggregates = add_aggregates(view.aggregates, request.rows, are_events=request.ids is not None)
        verdict = self._compute_verdict(rows, view)
        reasons = compute_reasons(view.model, rows, options) if options.reasons else None
        return Prediction(verdict, served_aggregates, reasons)

    def check_training_message(self, message: TrainingBatch | LateLabels) -> None:
        """Raise the error with which the served model, if one is loaded, would refuse the message."""
        view = self._node.view
        if view is None:
            return
        if view.aggregates and isinstance(message, TrainingBatch):
            view.aggregates.check_events(BatchSource(message.rows), time.time())
        if message.observe:
            view.model.explain_many(message.rows if isinstance(message, TrainingBatch) else [])
        else:
            rows = message.rows if isinstance(message, TrainingBatch) else Rows.from_input([{}] * len(message.y))
            view.model.check_many(rows, message.y, message.w)

    def handle_request(self, request: MessageFields) -> tuple[schemas.PredictResponse, bytes | None]:
        """Predict the rows of a decoded request.

        Returns
        -------
        response
            The predictions, with the optional fields that the request selects.
        served_rows_message
            The message to append to the log before the response is sent, or None if the request has no `ids`.
        """
        assert request.rows is not None
        options = request.request_options or _DEFAULT_OPTIONS
        view = self._node.require_view()
        if has_decision_options(options):
            view = view._replace(model=apply_decision_options(view.model, options))
        verdict, served_aggregates, reasons = self._predict_request(view, request, options)
        expert_shares = [
            {voter: share for voter, share in enumerate(row_shares) if share >= _MIN_EXPERT_SHARE}
            for row_shares in verdict.experts.tolist()
        ]
        response = schemas.PredictResponse(
            predictions=verdict.predictions,
            labels=list(verdict.labels),
            probabilities=verdict.probabilities.tolist(),
            experts=expert_shares,
            novelty=verdict.novelty.tolist(),
            model_version=view.version,
        )
        if reasons is not None:
            response.reasons = reasons
        if options.worth_labelling:
            response.worth_labelling = view.model.worth_labelling(verdict, options.worth_labelling)
        if request.ids is None:
            return response, None

        embeddings: dict[bytes, bytes] = {}
        for column, encoder in view.model.encoding.by_column.items():
            embeddings |= encoder.export_cache_entries(request.rows.get_non_numeric_values(column))
        json_rows = _attach_served_aggregates(request.get_json_rows(), served_aggregates)
        served_rows_message = msgspec.json.encode(
            schemas.ServedRows(json_rows, request.ids, verdict.predictions, embeddings or None)
        )
        if len(served_rows_message) > self._node.settings.max_body_bytes:
            raise RejectedError(
                "with their predictions the rows are over max_body_bytes: send fewer at a time", "limit"
            )
        response.ids = request.ids
        return response, served_rows_message


def check_response_size(row_count: int, label_count: int) -> None:
    if row_count * label_count > _MAX_PROBABILITIES:
        raise RejectedError(
            f"the response would hold over {_MAX_PROBABILITIES} probabilities: send fewer rows", "limit"
        )


def add_aggregates[Batch: (Rows, list[dict[str, Any]])](
    aggregates: WindowAggregates | None, rows: Batch, are_events: bool
) -> tuple[Batch, list[bytes]]:
    """Return `rows` with their window aggregates, if there are any. Nothing is recorded.

    Rows that `are_events` will be appended to the log, so each sees the earlier ones. For those, the second result
    holds the values with which the trainer is to learn them.
    """
    if aggregates is None:
        return rows, []
    compute_features = aggregates.preview_events if are_events else aggregates.read_features
    names, features = compute_features(BatchSource(Rows.from_input(rows)), time.time())
    return append_to_batch(rows, names, features), pack_served_aggregates(names, features) if are_events else []


def _attach_served_aggregates(json_rows: Sequence[Any], served_aggregates: list[bytes]) -> list[Any]:
    if not served_aggregates:
        return list(json_rows)
    rows = msgspec.json.decode(msgspec.json.encode(json_rows))  # a row may be raw JSON
    return [row | {SERVED_AGGREGATES_FIELD: values} for row, values in zip(rows, served_aggregates, strict=True)]


def has_decision_options(options: schemas.PredictRequest) -> bool:
    return options.threshold is not None or options.abstain is not None


def apply_decision_options(model: LiquidClassifier, options: schemas.PredictRequest) -> LiquidClassifier:
    """Apply the request's `threshold` and `abstain` to a shallow copy of the model, which other requests share."""
    model = copy.copy(model)
    if options.threshold is not None:
        model.threshold = options.threshold
    if options.abstain is not None:
        model.abstain = options.abstain
    return model


def check_explained_size(rows: Rows) -> None:
    if len(rows) * len(rows.columns) > _MAX_EXPLAINED_VALUES:
        raise RejectedError(f"reasons are given for at most {_MAX_EXPLAINED_VALUES} values: send fewer rows", "limit")


def compute_reasons(model: LiquidClassifier, rows: Rows, options: schemas.PredictRequest) -> list[list[schemas.Reason]]:
    check_explained_size(rows)
    max_reasons = _DEFAULT_REASON_COUNT if options.reasons is True else options.reasons
    return [
        [schemas.Reason(str(reason.column), reason.push) for reason in row_reasons]
        for row_reasons in model.reasons_many(rows, max_reasons)
    ]
