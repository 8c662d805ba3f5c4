"""Predict and validate requests with the models of their keys."""

import time
from typing import Any

from liquid_service.errors import RejectedError
from liquid_service.join.keyed_join import OBSERVE_ERROR_MESSAGE
from liquid_service.messages import LateLabels, MessageFields, TrainingBatch, schemas
from liquid_service.messages.row_keys import RowKeyReader, decode_json_rows
from liquid_service.monitoring.reports import PredictionReport
from liquid_service.node import Node
from liquid_service.serving.prediction import (
    Prediction,
    PredictionService,
    add_aggregates,
    apply_decision_options,
    check_explained_size,
    check_response_size,
    compute_reasons,
    has_decision_options,
)
from liquid_service.state.keyed_view import KeyedView
from liquid_service.state.trainer_state import ServingView
from liquid_stream import LiquidClassifier, Rows
from liquid_stream.aggregates.events import BatchSource
from liquid_stream.keyed import KeyVerdict
from liquid_stream.keyed.key_model import apply_decision_rule
from liquid_stream.keyed.processor import check_key_limit


class KeyedPredictionService(PredictionService):
    """A response has the labels of the request's keys only. A row has probability 0 for those of other keys."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._key_reader = RowKeyReader(node.settings.key_column, node.settings.excluded_columns)

    def _predict_request(
        self, view: ServingView, request: MessageFields, options: schemas.PredictRequest
    ) -> Prediction:
        if options.worth_labelling:
            raise RejectedError('"worth_labelling" is not supported with key_field')
        self._node.controls.cpu_throttle.record_request()
        keys = _require_keys(view)
        rows = self._decode_rows(request)
        indices_by_key = self._key_reader.group_rows(rows)
        class_counts = (keys.statistics[key].class_count for key in indices_by_key if key in keys.statistics)
        check_response_size(len(rows), max(class_counts, default=len(view.model.labels)))
        rows, served_aggregates = _add_key_aggregates(view, rows, indices_by_key, are_events=request.ids is not None)

        result = keys.classifier.explain_by_key(rows)
        result.raise_first_failure()
        check_response_size(len(rows), len(result.labels))
        if has_decision_options(options):
            result = result._replace(verdicts=[_decide_rows(view, verdict, options) for verdict in result.verdicts])
        verdict = result.merge_verdicts(view.model.n_voters)
        self._node.monitor.record_report(PredictionReport(verdict, None))
        reasons = self._compute_key_reasons(view, rows, indices_by_key, options) if options.reasons else None
        return Prediction(verdict, served_aggregates, reasons)

    def _decode_rows(self, message: MessageFields | TrainingBatch) -> list[dict[str, Any]]:
        return list(map(self._key_reader.drop_excluded_columns, decode_json_rows(message.get_json_rows())))

    def _select_features(self, rows: list[dict[str, Any]]) -> Rows:
        return Rows.from_input(rows).drop_columns({self._key_reader.key_column})

    def _compute_key_reasons(
        self,
        view: ServingView,
        rows: list[dict[str, Any]],
        indices_by_key: dict[str, list[int]],
        options: schemas.PredictRequest,
    ) -> list[list[schemas.Reason]]:
        check_explained_size(self._select_features(rows))
        reasons: list[list[schemas.Reason]] = [[] for _ in rows]
        for key, indices in indices_by_key.items():
            model = apply_decision_options(_select_model(view, key), options)
            key_reasons = compute_reasons(model, self._select_features([rows[index] for index in indices]), options)
            for index, row_reasons in zip(indices, key_reasons, strict=True):
                reasons[index] = row_reasons
        return reasons

    def check_training_message(self, message: TrainingBatch | LateLabels) -> None:
        """Check a batch of one key against its model. The trainer checks the others, and rejects only invalid rows."""
        if message.observe:
            raise RejectedError(OBSERVE_ERROR_MESSAGE)
        if isinstance(message, LateLabels):
            return
        rows = self._decode_rows(message)
        indices_by_key = self._key_reader.group_rows(rows)
        view = self._node.view
        if view is None or len(indices_by_key) != 1:
            return
        (key,) = indices_by_key
        keys = _require_keys(view)
        features = self._select_features(rows)
        if key not in keys.statistics:
            check_key_limit(len(keys.statistics), self._node.settings.max_keys)
        if aggregates := keys.select_aggregates(key) or view.aggregates:
            aggregates.check_events(BatchSource(message.rows), time.time())
        if key in keys.statistics or not keys.classifier.shared:  # the shared model's columns do not bind a new key
            _select_model(view, key).check_many(features, message.y, message.w)


def create_prediction_service(node: Node) -> PredictionService:
    return KeyedPredictionService(node) if node.settings.key_field else PredictionService(node)


def _require_keys(view: ServingView) -> KeyedView:
    assert view.keys is not None
    return view.keys


def _select_model(view: ServingView, key: str) -> LiquidClassifier:
    """Return the key's own model or, if it has none, the one that predicts for it."""
    keys = _require_keys(view)
    return keys.classifier.inspect_key(key) if key in keys.statistics else view.model


def _decide_rows(view: ServingView, key_verdict: KeyVerdict, options: schemas.PredictRequest) -> KeyVerdict:
    """Select the predictions again, with the request's `threshold` and `abstain`."""
    model = apply_decision_options(_select_model(view, key_verdict.key), options)
    return key_verdict._replace(verdict=apply_decision_rule(key_verdict.verdict, model.decision_rule, model))


def _add_key_aggregates(
    view: ServingView, rows: list[dict[str, Any]], indices_by_key: dict[str, list[int]], are_events: bool
) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Like `add_aggregates`, with the aggregates of each row's key if the keys have separate ones."""
    keys = _require_keys(view)
    if keys.aggregates is None:
        return add_aggregates(view.aggregates, rows, are_events)
    extended_rows = rows.copy()
    served_aggregates = [b""] * len(rows) if are_events else []
    for key, indices in indices_by_key.items():
        key_rows, key_values = add_aggregates(keys.select_aggregates(key), [rows[i] for i in indices], are_events)
        for position, index in enumerate(indices):
            extended_rows[index] = key_rows[position]
            if are_events:
                served_aggregates[index] = key_values[position]
    return extended_rows, served_aggregates
