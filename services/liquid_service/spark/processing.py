"""Apply one key's records with the service's record processor."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import override

import msgspec

from liquid_service.errors import FatalError
from liquid_service.log import DeadLetter, Record
from liquid_service.messages import Event, EventBatch
from liquid_service.messages.schemas import Prediction
from liquid_service.spark.events import NO_LOG_TOPIC, KeyRecord
from liquid_service.spark.key_state import KeyState
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.training.faults import FaultTracker
from liquid_service.training.keyed_updater import KeyedModelUpdater
from liquid_service.training.output import ProcessorOutput
from liquid_service.training.record_processor import RecordProcessor
from liquid_stream import InputError, KeyedClassifier

logger = logging.getLogger(__name__)


class _KeyUpdater(KeyedModelUpdater):
    @override
    def flush_predictions(self) -> None:
        """Use the published version. The service's also counts the partial step, so it depends on when this runs."""
        self._batcher.predict_rows(self.latest_model, self._models.rows_learned)


class _KeyRecordProcessor(RecordProcessor):
    def __init__(self, state: KeyedTrainerState, faults: FaultTracker) -> None:
        super().__init__(state, faults)
        self.updater = _KeyUpdater(state, self._collector, faults)

    def process_records(self, records: list[KeyRecord]) -> ProcessorOutput:
        for record in records:
            log_record = Record(record.partition_key, record.offset, record.timestamp)
            self.process_record(log_record, EventBatch(record.events, []))
            while self.has_pending_rows:
                self.release_rows()
        return self.flush_output()


def process_records(
    load_state: Callable[[], KeyState], records: list[KeyRecord]
) -> tuple[KeyState, list[Prediction | DeadLetter]]:
    """Return the key's new state, and its outputs.

    After an unexpected exception this starts again from `load_state`, as the service does from its last snapshot.
    """
    faults = FaultTracker()
    while True:
        state = load_state()
        processor = _KeyRecordProcessor(state.trainer_state, faults)
        try:
            output = processor.process_records(records)
        except FatalError, MemoryError, OSError:
            raise
        except Exception as error:
            logger.exception("The key %r failed unexpectedly, and is processed again to find the cause", state.key)
            _check_model_can_train(state)
            faults.record_fault(processor.last_record, processor.updater.rows_before_step, error)
        else:
            return state, [*output.predictions, *_create_dead_letters(output, records)]


def _check_model_can_train(state: KeyState) -> None:
    """Raise if a new model also fails on a row without features, since then no event is the cause."""
    classifier = state.trainer_state.model.require_models().classifier
    with suppress(InputError):
        KeyedClassifier(classifier.model, classifier.key_field).learn_one({classifier.key_field: state.key}, 0)


def _create_dead_letters(output: ProcessorOutput, records: list[KeyRecord]) -> list[DeadLetter]:
    """A record's original value is not shuffled, so its dead letter holds the key's decoded events."""
    if not output.rejections:
        return []
    events_by_location = {(record.partition_key, record.offset): record.events for record in records}
    dead_letters = []
    for record, error in output.rejections:
        if record.value is None:
            record.value = _encode_events(events_by_location[record.partition_key, record.offset])
        dead_letters.append(DeadLetter.from_record(NO_LOG_TOPIC, record, error.code, str(error)))
    return dead_letters


def _encode_events(events: list[Event]) -> bytes:
    return msgspec.json.encode([{"id": event.id, "x": event.row, "y": event.label} for event in events])
