"""Each event and each label counts once in the window aggregates, whatever its path through the label join."""

import pytest

from liquid_service.errors import FatalError
from liquid_service.settings import Settings
from tests.service.card_payments import AGGREGATE_SETTINGS, LibraryReference, create_records
from tests.service.processor_harness import HOUR, ProcessorHarness

COUNTS = "count by card, 30d", "count(labels) by card, 30d", "count(label=True) by card, 30d"


def create_harness(directory, **settings):
    return ProcessorHarness(directory, entities="card", time_field="time", **settings)


def create_event(row_id, seconds=0, **fields):
    return "events", {"id": row_id, "card": "c", "time": 0, "amount": 5} | fields, seconds


def create_label(row_id, label, seconds=0):
    return "labels", {"id": row_id, "label": label}, seconds


def advance_time(seconds):
    return [("events", [], seconds)] * 10


def get_counts(view):
    features = view.aggregates.transform_one({"card": "c", "time": 0})
    return [features.get(name, 0) for name in COUNTS]


def test_features_and_model_equal_those_of_the_library_across_restarts(tmp_path):
    records = create_records(day_count=3)
    reference = LibraryReference(records)
    harness = ProcessorHarness(tmp_path, **AGGREGATE_SETTINGS, max_waiting_bytes=600_000)
    for start in range(0, len(records), 700):
        view = harness.send_records(records[start : start + 700])
        harness.restart()
    probe = list(reference.features_by_id.values())[-100:]
    assert view.aggregates.get_features(probe) == reference.aggregates.get_features(probe)
    assert view.model.predict_proba_many(probe).equals(reference.train_model().predict_proba_many(probe))


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([create_event(1), create_event(2), create_label(2, True)], [2, 1, 1]),
        ([create_event(1), create_event(1), create_label(1, True), create_label(1, True), create_event(1)], [1, 1, 1]),
        ([create_label(1, True)], [0, 0, 0]),
        ([create_label(1, True), create_event(1)], [1, 1, 1]),
        ([create_event(1), create_event(2), create_label(2, True), create_label(2, False)], [2, 1, 0]),
        ([create_event(1), create_event(1, label=True)], [1, 1, 1]),
        ([create_event(1, label=True), create_event(1, label=True)], [1, 1, 1]),
        ([create_event(1, label=True), create_event(1, label=False)], [1, 1, 0]),
        ([create_event(1), create_event(2, label=True)], [2, 1, 1]),
        ([create_event(None, label=True), create_event(None, label=False)], [2, 2, 1]),
    ],
    ids=[
        "label before maturity",
        "redeliveries",
        "label without a row",
        "early label",
        "correction",
        "label in a copy of the event",
        "labelled event twice",
        "corrected event",
        "labelled event that waits",
        "labelled events without ids",
    ],
)
def test_counts(tmp_path, records, expected):
    assert get_counts(create_harness(tmp_path).send_records(records)) == expected


def test_chargeback_counts_at_once_and_replaces_a_default_label(tmp_path):
    harness = create_harness(tmp_path, default_label=False, label_after="1h")
    events = [create_event(row_id) for row_id in range(3)]
    assert get_counts(harness.send_records([*events, create_label(0, True), *advance_time(1)])) == [3, 1, 1]
    assert get_counts(harness.send_records(advance_time(2 * HOUR))) == [3, 3, 1]
    harness.restart()
    assert get_counts(harness.send_records([create_label(1, True, 2 * HOUR)])) == [3, 3, 2]


def test_row_is_learned_with_the_aggregates_of_its_first_delivery(tmp_path):
    harness = create_harness(tmp_path)
    labels = [create_label(row_id, row_id == 2) for row_id in range(3)]
    harness.send_records([*map(create_event, range(3)), create_event(1), *labels])
    examples = harness.state.model.partial_step
    assert [example.features[COUNTS[0]] for example in examples] == [0, 1, 2]
    assert [example.features[COUNTS[1]] for example in examples] == [0, 0, 0]


def test_redelivery_is_predicted_without_its_own_label(tmp_path):
    harness = ProcessorHarness(tmp_path, **AGGREGATE_SETTINGS)
    harness.send_records(create_records(day_count=2))
    event = "events", {"id": "again", "card_id": "c1", "merchant_id": "m1", "amount": 30}, 2 * 24 * HOUR
    harness.send_records([event])
    harness.send_records([("labels", {"id": "again", "label": True}, event[2]), event])
    first, second = harness.predictions[-2:]
    assert (first.id, first.probabilities) == (second.id, second.probabilities)


def test_event_with_an_invalid_time_is_rejected_alone(tmp_path):
    events = [create_event(1)[1], create_event(2, time="soon")[1], create_event(3)[1]]
    view = create_harness(tmp_path).send_records([("events", events, 0)])
    assert (view.counts["rejected"], view.counts["waiting"], get_counts(view)[0]) == (1, 2, 2)


def test_record_timestamp_is_the_default_time(tmp_path):
    harness = ProcessorHarness(tmp_path, entities="card", columns="time=ignore")
    harness.send_records([create_event(1), create_event(2, 90), create_label(1, True), create_label(2, False)])
    assert harness.state.model.partial_step[1].features["seconds since the last event by card"] == 90
    assert harness.state.model.aggregates.number_columns == ["amount"]


def test_entities_can_be_added_and_omitted_but_not_changed(tmp_path):
    harness = ProcessorHarness(tmp_path)
    plain_settings = harness.settings
    harness.send_records([create_event(1)])
    harness.settings = create_harness(tmp_path).settings
    harness.restart()
    harness.send_records([create_event(2)])
    harness.settings = plain_settings
    harness.restart()
    assert get_counts(harness.send_records([create_label(1, True), create_label(2, True)])) == [1, 1, 1]
    harness.settings = create_harness(tmp_path, windows="1d").settings
    with pytest.raises(FatalError, match=r"windows is \['1d'\], but the snapshot was trained with \['1h', "):
        harness.restart()


def test_misspelled_entity_is_logged(tmp_path, caplog):
    events = [create_event(row_id)[1] for row_id in range(1000)]
    ProcessorHarness(tmp_path, entities="card,crad").send_records([("events", events, 0)])
    assert caplog.messages == ["None of 1000 events had the entity 'crad': check --entities"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"time_field": "time"}, "time_field needs entities"), ({"entities": "a+id"}, "id is the id_field")],
)
def test_invalid_combination_of_settings_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings(kafka="127.0.0.1:1", label_field="label", id_field="id", **settings)
