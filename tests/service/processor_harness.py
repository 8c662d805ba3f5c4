"""The trainer's record processor without a log or threads, for tests that need many records."""

import json

from liquid_service.checkpoints.model_factory import create_model
from liquid_service.log import Record
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages import EventReader
from liquid_service.monitoring.reports import StepReport
from liquid_service.settings import Settings
from liquid_service.state.trainer_state import TrainerState
from liquid_service.training.faults import FaultTracker
from liquid_service.training.record_processor import RecordProcessor

START_TIMESTAMP = 1_700_000_000
MINUTE = 60
HOUR = 3600
DAY = 86_400


class ProcessorHarness:
    """Feeds a `RecordProcessor` from the topics `events` and `labels`, whose records have the fields `id` and `label`.

    `predictions` and `learned_labels` accumulate the processor's output, in order.
    """

    def __init__(self, directory, **settings):
        topics = {"topic": "events", "label_topic": "labels", "predictions_topic": "predictions"}
        self.settings = Settings(kafka="127.0.0.1:1", id_field="id", label_field="label", **topics | settings)
        self.blob_store = BlobStore(directory)
        self.event_reader = EventReader(self.settings)
        self.predictions = []
        self.learned_labels = []
        self.open_state(TrainerState.from_classifier(self.settings, create_model(self.settings), ""))

    def open_state(self, state):
        assert state.open_join(self.blob_store)
        self.state = state
        self.processor = RecordProcessor(state, FaultTracker())

    def restart(self):
        """Collect the pending output, and replace the state with one restored from its snapshot."""
        self.get_view()
        self.open_state(TrainerState.from_bytes(self.state.create_snapshot(1).data, self.settings))

    def send_records(self, records):
        """Process (topic, value, seconds since `START_TIMESTAMP`) tuples in order, and return the serving view."""
        for topic, value, seconds in records:
            data = json.dumps(value).encode()
            partition_key = f"{topic}:0"
            offset = self.state.log.offsets.get(partition_key, 0)
            record = Record(partition_key, offset, START_TIMESTAMP + float(seconds), data)
            self.processor.process_record(record, self.event_reader.read_events(data, None, topic == "labels"))
            while self.processor.has_pending_rows:
                self.processor.release_rows()
        return self.get_view()

    def get_view(self):
        """Collect the pending output, and return the serving view."""
        view, output = self.processor.create_view()
        self.predictions += output.predictions
        for report in output.reports:
            if isinstance(report, StepReport):
                self.learned_labels.extend(report.y)
        return view
