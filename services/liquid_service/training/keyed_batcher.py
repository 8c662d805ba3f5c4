"""Predict, in batches, the unlabelled rows of many keys."""

from functools import partial

from liquid_service.errors import RejectedError
from liquid_service.monitoring.reports import PredictionReport
from liquid_service.state.batch_training import bisect_rejections
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.training.output import OutputCollector
from liquid_service.training.prediction_batcher import PredictionBatcher, PredictionRequest, reject_unexpected_errors
from liquid_stream import LiquidClassifier
from liquid_stream.keyed import KeyedResult


class KeyedPredictionBatcher(PredictionBatcher):
    """Each prediction has only the labels of its own key."""

    def __init__(self, state: KeyedTrainerState, collector: OutputCollector) -> None:
        super().__init__(state.settings, collector)
        self._models = state.model.require_models()
        self._key_reader = state.key_reader

    def _predict_requests(self, model: LiquidClassifier, requests: list[PredictionRequest], model_version: int) -> None:
        """Predict with the models of the keys. `model` is their template."""
        for part, outcome in bisect_rejections(partial(self._explain_part, requests), 0, len(requests)):
            if isinstance(outcome, RejectedError):
                request = requests[part.start]
                self._reject_request(request, outcome, self._key_reader.find_key(request.features))
            else:
                self._store_result(model, requests[part], outcome, model_version)

    def _explain_part(self, requests: list[PredictionRequest], part: slice) -> KeyedResult:
        with reject_unexpected_errors(part):
            rows = [self._key_reader.drop_excluded_columns(request.features) for request in requests[part]]
            return self._models.classifier.explain_by_key(rows)

    def _store_result(
        self, model: LiquidClassifier, requests: list[PredictionRequest], result: KeyedResult, model_version: int
    ) -> None:
        for key, row_indices, verdict in result.verdicts:
            key_requests = [requests[index] for index in row_indices]
            self._store_predictions(key_requests, verdict, model_version)
            if verdict.labels and key not in self._models.statistics:
                for request in key_requests:  # their order is that of the shared model's labels, and not the key's
                    request.row.probabilities = ()
            if key_requests[0].record:
                self._collector.add_report(PredictionReport(verdict, None))
        for _, row_indices, error in result.failures:
            if len(row_indices) == 1:
                self._reject_request(requests[row_indices[0]], RejectedError.from_error(error))
                continue
            middle = len(row_indices) // 2
            for half in row_indices[:middle], row_indices[middle:]:
                self._predict_requests(model, [requests[index] for index in half], model_version)
