"""An unexpected exception rejects at most one record, unless it recurs on every record."""

import json

import pytest

from liquid_service.client import encode_json
from liquid_service.join.label_join import LabelJoin
from liquid_service.messages import MessageReader
from liquid_stream import LiquidClassifier
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    generate_labelled_rows,
    train_reference_model,
)
from tests.service.harness import wait_for_fatal_error

POISON_ROW = {"a": 1.0, "poison": 1.0}


@pytest.fixture
def fail_training(monkeypatch):
    """A function that makes training raise, after updating the model, if `is_poison(column_names)` is true."""
    original = LiquidClassifier.predict_learn_many

    def patch_training(is_poison):
        def predict_learn_many(model, X, y, w=None):
            verdict = original(model, X, y, w)
            if is_poison(getattr(X, "columns", ())):
                raise ZeroDivisionError("injected")
            return verdict

        monkeypatch.setattr(LiquidClassifier, "predict_learn_many", predict_learn_many)

    return patch_training


def assert_dead_letters(service, expected):
    dead_letters = service.wait_for_dead_letters(len(expected))
    assert [(record["offset"], record["code"]) for record in dead_letters] == expected


def test_batch_with_a_new_class_in_every_row_is_learned(start_service):
    service = start_service()
    X = [{"a": index} for index in range(30)]
    service.post_and_parse("/learn", {"X": X, "y": list(range(30))})
    assert service.wait_for_status(rows_learned=30, rejected=0)["labels"] == list(range(30))
    assert service.post_and_parse("/predict", {"X": X[::29]})["predictions"][0] < 15


def test_failed_training_restores_the_model_and_dead_letters_the_record(start_service, log_settings, fail_training):
    fail_training(lambda columns: "poison" in columns)
    service = start_service(**log_settings)
    for message in (
        encode_batch(0),
        encode_batch(1),
        encode_json([POISON_ROW], ["ant"]),
        encode_batch(2),
        encode_json([POISON_ROW], ["bee"]),
        encode_batch(3),
    ):
        service.post_and_parse("/learn", message)
    service.wait_for_status(rejected=2, rows_learned=64)
    assert_serves_model(service, train_reference_model(range(4)))
    assert_dead_letters(service, [(2, "internal"), (4, "internal")])
    assert service.get("/healthz").status_code == 200


def test_only_the_failing_event_of_a_step_is_dead_lettered(start_service, broker, kafka_settings, topic, fail_training):
    fail_training(lambda columns: "poison" in columns)
    events = [x | {"kind": y} for x, y in generate_labelled_rows(range(20))]
    events.insert(100, POISON_ROW | {"kind": "ant"})
    broker.create_topic(topic)
    broker.produce_records((topic, event) for event in events)
    service = start_service(**kafka_settings, label_field="kind")
    assert "poison" not in service.wait_for_status(rows_learned=320, rejected=1)["columns"]
    assert_dead_letters(service, [(100, "internal")])
    assert service.post_and_parse("/predict", {"X": PROBE_ROWS[:2]})["predictions"] == ["ant", "bee"]


@pytest.mark.parametrize(("cls", "method"), [(LabelJoin, "add_label"), (MessageReader, "read_logged_message")])
def test_exception_outside_training_dead_letters_the_record(start_service, monkeypatch, cls, method):
    original = getattr(cls, method)

    def raise_on_poison(self, *args):
        if "poison" in str(args):
            raise ZeroDivisionError("injected")
        return original(self, *args)

    monkeypatch.setattr(cls, method, raise_on_poison)
    service = start_service()
    X, y = generate_batch(0)
    service.post_and_parse("/predict", {"X": X, "ids": list(range(16))})
    service.post_and_parse("/label", {"ids": [0, "poison"], "y": ["cow", "cow"]})
    service.post_and_parse("/label", {"ids": list(range(16)), "y": y})
    assert_serves_model(service, train_reference_model([0]))
    assert_dead_letters(service, [(1, "internal")])


@pytest.mark.parametrize(
    ("is_poison", "message"),
    [(lambda _: True, "fails on any row"), (lambda columns: "a" in columns, "20 consecutive records")],
)
def test_fault_on_every_record_stops_the_service_and_loses_nothing(
    start_service, fail_training, monkeypatch, is_poison, message
):
    service = start_service(snapshot_seconds=3600)
    fail_training(is_poison)
    body = json.dumps({"x": PROBE_ROWS[0], "y": "ant"}).encode()
    futures = [service.node.log.append_message(body) for _ in range(30)]
    for future in futures:
        future.result()
    assert message in wait_for_fatal_error(service)
    monkeypatch.undo()
    assert start_service(state_dir=service.state_dir).wait_for_status(rows_learned=30)["rejected"] == 0
