"""A stream of tenants whose labels contradict each other, and a keyed record processor for it."""

import json

import numpy as np

from liquid_service.log import Record
from liquid_service.messages import KeyCommand
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.training.faults import FaultTracker
from liquid_service.training.record_processor import RecordProcessor
from liquid_stream import KeyedClassifier, LiquidClassifier
from tests.service.processor_harness import START_TIMESTAMP, ProcessorHarness

LABELS_BY_TENANT = {"acme": ("low", "high"), "bolt": ("high", "low"), "core": ("cold", "warm")}
"""The labels of a negative and of a positive amount."""
PROBE_ROWS = [{"tenant": tenant, "amount": amount} for tenant in LABELS_BY_TENANT for amount in (-2.0, 2.0)]
PROBE_LABELS = [label for labels in LABELS_BY_TENANT.values() for label in labels]


def generate_batch(seed, row_count=60, tenants=tuple(LABELS_BY_TENANT)):
    """Return rows of `tenants` in turn, and their labels."""
    rng = np.random.default_rng(seed)
    amounts = rng.normal(rng.choice([-2, 2], row_count), 0.5).round(3).tolist()
    X = [{"tenant": tenants[index % len(tenants)], "amount": amount} for index, amount in enumerate(amounts)]
    return X, [LABELS_BY_TENANT[row["tenant"]][row["amount"] > 0] for row in X]


def generate_drifting_batches():
    """Return 240 rows of each tenant, and then 120 rows of `bolt` with its labels exchanged."""
    batches = [generate_batch(seed, 180) for seed in range(4)]
    for seed in range(4, 7):
        X, y = generate_batch(seed, 40, tenants=("acme",))
        batches.append(([row | {"tenant": "bolt"} for row in X], y))
    return batches


def train_reference_model(batches, shared=False):
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant", shared)
    for X, y in batches:
        model.predict_learn_many(X, y)
    return model


def learn_batches(service, batches):
    """Send the batches to /learn, and wait until they are learned."""
    expected_count = service.get_status()["rows_learned"] + sum(len(y) for _, y in batches)
    for X, y in batches:
        service.post_and_parse("/learn", {"X": X, "y": y})
    service.wait_for_status(rows_learned=expected_count)


def assert_serves_model(service, model):
    """Wait until `service` has as many rows as `model`, and assert that their probabilities are identical."""
    service.wait_for_status(rows_learned=sum(statistics.rows_learned for statistics in model.statistics.values()))
    response = service.post_and_parse("/predict", {"X": PROBE_ROWS})
    expected = model.explain_many(PROBE_ROWS)
    assert response["labels"] == list(expected.labels)
    assert response["probabilities"] == expected.probabilities.tolist()


class KeyedHarness(ProcessorHarness):
    """A `ProcessorHarness` with the key field `tenant`. `rejections` accumulates the reasons of the dead letters."""

    def __init__(self, directory, **settings):
        self.rejections = []
        directory.mkdir(exist_ok=True)
        super().__init__(directory, **{"key_field": "tenant", "state_dir": directory} | settings)

    def open_state(self, state):
        if not isinstance(state, KeyedTrainerState):
            state = KeyedTrainerState.from_classifier(self.settings, state.model.classifier, "")
        assert state.open_models(self.blob_store)
        assert state.open_join(self.blob_store)
        self.state = state
        self.faults = FaultTracker()
        self.processor = RecordProcessor(state, self.faults)

    def restart(self):
        self.get_view()
        self.open_state(KeyedTrainerState.from_bytes(self.state.create_snapshot(1).data, self.settings))

    def get_view(self):
        view, output = self.processor.create_view()
        self.predictions += output.predictions
        self.rejections += [str(rejected) for _, rejected in output.rejections]
        return view

    def finish_step(self):
        """Learn the partial step, as an idle trainer does, and return the serving view."""
        self.processor.updater.finish_step()
        return self.get_view()

    def delete_key(self, key):
        record = Record("0", self.state.log.offsets.get("0", 0), START_TIMESTAMP, json.dumps(key).encode())
        self.processor.process_record(record, KeyCommand(key, None))
        return self.get_view()
