"""Records of card payments, and the library's result for them, which the service must reproduce."""

from collections import deque

from liquid_stream import LiquidClassifier, WindowAggregates
from liquid_stream.datasets import generate_card_payments

AGGREGATE_SETTINGS = {"entities": "card_id,merchant_id", "time_field": "created_at"}
LABEL_DELAY_ROWS = 300


def create_records(day_count):
    """Return (topic, value, seconds) tuples. Each label follows its event by `LABEL_DELAY_ROWS` events."""
    payments = generate_card_payments(day_count).rename(columns={"payment_id": "id", "is_fraud": "label"})
    seconds = (payments["created_at"] - payments["created_at"][0]).dt.total_seconds()
    pending_labels = deque()
    records = []
    for event, time in zip(payments.astype({"created_at": str}).to_dict("records"), seconds, strict=True):
        pending_labels.append({"id": event["id"], "label": event.pop("label")})
        records.append(("events", event, time))
        if len(pending_labels) > LABEL_DELAY_ROWS:
            records.append(("labels", pending_labels.popleft(), time))
    # Distinct timestamps fix the order in which the topics are merged.
    return [(topic, value, time + index / 1000) for index, (topic, value, time) in enumerate(records)]


class LibraryReference:
    """Applies records with the public API, and learns in the service's steps of 128 rows."""

    def __init__(self, records):
        self.aggregates = WindowAggregates(["card_id", "merchant_id"], "created_at")
        self.features_by_id = {}
        self._labels_by_id = {}
        for topic, value, _ in records:
            if topic == "events":
                row = {name: item for name, item in value.items() if name != "id"}
                (self.features_by_id[value["id"]],) = self.aggregates.add_events([row])
            else:
                self.aggregates.add_labels([self.features_by_id[value["id"]]], [value["label"]])
                self._labels_by_id[value["id"]] = value["label"]

    def train_model(self):
        model = LiquidClassifier(seed=0)
        rows = [self.features_by_id[row_id] for row_id in self._labels_by_id]
        labels = list(self._labels_by_id.values())
        for start in range(0, len(rows), 128):
            model.learn_many(rows[start : start + 128], labels[start : start + 128])
        return model
