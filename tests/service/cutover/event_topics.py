"""An event topic and a label topic whose records are numbered, with a reference model for any range of them."""

import json
import time

from liquid_service.training.model_updater import STEP_ROWS
from tests.service.drifting_stream import generate_labelled_rows, train_reference_model
from tests.service.harness import ZERO_JOIN_COUNTS

START_TIMESTAMP = round(time.time()) - 86_400
ROWS = generate_labelled_rows(range(100))


class EventTopics:
    """Event `i` has the id `i`, the offset `i` and the timestamp `START_TIMESTAMP + i`."""

    def __init__(self, broker, name):
        self.broker = broker
        self.has_time_field = False
        self.events = name
        self.labels = f"{name}-labels"
        self.predictions = f"{name}-scores"
        for topic in self.events, self.labels, self.predictions:
            broker.create_topic(topic)
        names = {"topic": self.events, "label_topic": self.labels, "id_field": "id", "label_field": "kind"}
        self.settings = {"kafka": broker.address} | names
        self.publishing_settings = self.settings | {"predictions_topic": self.predictions}

    def send_rows(self, event_indices, label_indices=None):
        """Send events, and labels that are half a second later. By default each event gets its label."""
        label_indices = event_indices if label_indices is None else label_indices
        events = [(self.events, self._create_event(i), START_TIMESTAMP + i) for i in event_indices]
        labels = [(self.labels, {"id": i, "kind": ROWS[i][1]}, START_TIMESTAMP + i + 0.5) for i in label_indices]
        self.broker.produce_records(events + labels)

    def _create_event(self, index):
        time_field = {"time": START_TIMESTAMP + index} if self.has_time_field else {}
        return ROWS[index][0] | {"id": index, "card": index % 7} | time_field

    def wait_for_predicted_ids(self, last_id):
        """Return the ids on the predictions topic, once the last one is `last_id`."""

        def poll_ids():
            ids = [int(json.loads(message.value)["id"]) for message in self.broker.consume_messages(self.predictions)]
            return ids if ids[-1:] == [last_id] else None

        return self.broker.wait_until(poll_ids, f"the prediction for {last_id}")


def train_on_events(indices, **settings):
    """Return a model that has learned these events once, in the service's steps."""
    rows = [(ROWS[i][0] | {"card": i % 7}, ROWS[i][1]) for i in indices]
    steps = (zip(*rows[start : start + STEP_ROWS], strict=True) for start in range(0, len(rows), STEP_ROWS))
    return train_reference_model([(list(X), list(y)) for X, y in steps], **settings)


def wait_for_join(service, **counts):
    return service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | counts)
