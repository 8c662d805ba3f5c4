"""Predict, in batches, the unlabelled rows that the trainer reads."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from liquid_service.errors import RejectedError
from liquid_service.join.segment import StoredRow
from liquid_service.log import Record, parse_partition_key
from liquid_service.messages import schemas
from liquid_service.monitoring.reports import PredictionReport
from liquid_service.state.batch_training import bisect_rejections
from liquid_service.state.trainer_state import StateSettings
from liquid_service.training.output import OutputCollector
from liquid_stream import InputError, LiquidClassifier, Rows, Verdict

logger = logging.getLogger(__name__)

_MAX_STORED_PROBABILITIES = 16


@contextmanager
def reject_unexpected_errors(part: slice) -> Iterator[None]:
    """Convert an unexpected exception from predicting the rows in `part` to a `RejectedError`."""
    try:
        yield
    except InputError, OSError:
        raise
    except Exception as error:
        if part.stop - part.start == 1:
            logger.exception("Predicting a row failed unexpectedly")
        raise RejectedError.from_unexpected(error) from None


class PredictionRequest(NamedTuple):
    row: StoredRow
    features: dict[str, Any]
    record: Record | None


class PredictionBatcher:
    """Collects rows, and stores their predictions in them at `predict_rows`, which must precede any training."""

    def __init__(self, settings: StateSettings, collector: OutputCollector) -> None:
        self._excluded_columns = settings.excluded_columns
        self._is_publishing = settings.is_publishing_predictions
        self._collector = collector
        self._requests: list[PredictionRequest] = []

    def add_row(self, row: StoredRow, features: dict[str, Any], record: Record | None) -> None:
        """Queue a row. If `record` is None, its prediction is stored, but not published, counted or dead-lettered."""
        self._requests.append(PredictionRequest(row, features, record))

    def predict_rows(self, model: LiquidClassifier, model_version: int) -> None:
        if requests := self._requests:
            self._requests = []
            self._predict_requests(model, requests, model_version)

    def _predict_requests(self, model: LiquidClassifier, requests: list[PredictionRequest], model_version: int) -> None:
        attempt = partial(self._predict_part, model, requests)
        for part, outcome in bisect_rejections(attempt, 0, len(requests)):
            if isinstance(outcome, RejectedError):
                self._reject_request(requests[part.start], outcome)
            else:
                self._store_predictions(requests[part], outcome, model_version)

    def _reject_request(self, request: PredictionRequest, rejected: RejectedError, key: str | None = None) -> None:
        if request.record:
            reason = f"the id {request.row.id!r} got no prediction: {rejected}"
            self._collector.add_rejection(request.record, RejectedError(reason, rejected.code), key)

    def _predict_part(self, model: LiquidClassifier, requests: list[PredictionRequest], part: slice) -> Verdict:
        with reject_unexpected_errors(part):
            rows = Rows.from_input([request.features for request in requests[part]])
            rows = rows.drop_columns(self._excluded_columns)
            verdict = model.explain_many(rows)
        if requests[part.start].record:
            self._collector.add_report(PredictionReport(verdict, rows))
        return verdict

    def _store_predictions(self, requests: list[PredictionRequest], verdict: Verdict, model_version: int) -> None:
        labels = list(verdict.labels)
        results = zip(
            requests, verdict.predictions, verdict.probabilities.tolist(), verdict.novelty.tolist(), strict=True
        )
        for (row, _, record), prediction, probabilities, novelty in results:
            if row.prediction is None:  # otherwise it was served over HTTP, and that prediction is the one to score
                row.prediction = prediction
            if labels:
                row.probabilities = tuple(probabilities) if len(labels) <= _MAX_STORED_PROBABILITIES else ()
            if record and self._is_publishing:
                location = *parse_partition_key(record.partition_key, ""), record.offset
                self._collector.output.predictions.append(
                    schemas.Prediction(row.id, prediction, labels, probabilities, novelty, model_version, *location)
                )
