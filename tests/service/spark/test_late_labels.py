"""Late labels and window aggregates in the job, and the state that holds them."""

import copy
import json
import random
from operator import itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.errors import FatalError
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.state.trainer_state import parse_snapshot_metadata
from liquid_stream import LiquidClassifier, WindowAggregates
from tests.service.spark.simulation import ServicePerKey, SimulatedJob, get_probabilities
from tests.service.tenant_events import TENANTS, export_models, generate_events, run_library_loop, split_event

TWO_TENANTS = TENANTS[:2]
LATE_LABELS = {"id_field": "id", "label_topic": "labels"}
NO_CACHE = {"max_key_memory_bytes": 1}


def generate_records(seed, event_count=100):
    """Return records with distinct timestamps. Labels are prompt, early, late or missing, and some records repeat."""
    rng = random.Random(seed)
    records = []
    for index, event in enumerate(generate_events(event_count, seed, TWO_TENANTS, labelled_fraction=1)):
        row, label = split_event(event, f"event-{index}")
        time = index / 4
        if rng.random() < 0.1:
            records.append(("events", row | label, time))
            continue
        records.append(("events", row, time))
        if rng.random() < 0.9:
            records.append((rng.choice(("events", "labels", "labels")), label, time + rng.uniform(-0.5, 4)))
    records += [(topic, value, time + 1) for topic, value, time in rng.sample(records, 5)]
    records.sort(key=itemgetter(2))
    return [(topic, value, index / 8) for index, (topic, value, _) in enumerate(records)]


@pytest.mark.parametrize(
    "service_settings",
    [
        {"max_waiting_seconds": 10},
        {"default_label": "none", "label_after": 3, "entities": "channel", "max_waiting_bytes": 8000},
    ],
)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 1000), boundaries=st.sets(st.integers(1, 150), min_size=1, max_size=4), is_cached=st.booleans()
)
def test_results_equal_the_service_for_any_micro_batch_boundaries(
    tmp_path_factory, service_settings, seed, boundaries, is_cached
):
    directory = tmp_path_factory.mktemp("job")
    records = generate_records(seed)
    service = ServicePerKey(directory, TWO_TENANTS, **service_settings).send_records(records)
    job = SimulatedJob(directory / "models", **LATE_LABELS | service_settings | ({} if is_cached else NO_CACHE))
    job.send_micro_batches(records, boundaries)
    assert len(job.read_models()) == len(TWO_TENANTS)
    assert job.read_models() == service.export_models()
    probabilities_by_id = {prediction["id"]: get_probabilities(prediction) for prediction in job.predictions}
    assert probabilities_by_id == service.get_probabilities_by_id()
    assert not job.dead_letters


def test_labels_in_a_later_micro_batch_give_the_library_models_and_correct_predictions(tmp_path):
    events = generate_events(100, tenants=TWO_TENANTS, labelled_fraction=1)
    rows, labels = zip(*(split_event(event, index) for index, event in enumerate(events)), strict=True)
    job = SimulatedJob(tmp_path, **LATE_LABELS | NO_CACHE).send_events(rows)
    assert not job.read_models()
    job.send_records([("labels", label, 0) for label in labels])
    assert job.read_models() == export_models(run_library_loop(events)[0])
    job.send_events([{"tenant": tenant, "amount": amount} for tenant in TWO_TENANTS for amount in (-1.5, 1.5)])
    predictions = [prediction["prediction"] for prediction in job.predictions]
    assert predictions == [None] * len(rows) + ["low-0", "high-0", "high-1", "low-1"]


def test_default_label_and_aggregates_predict_from_the_history_of_a_card(tmp_path):
    """Only fraud is reported. The model ignores the card, so only its aggregates distinguish the rows."""
    rng = random.Random(0)
    records = []
    for index in range(300):
        card = f"card-{rng.randrange(8)}"
        records.append(("events", {"id": index, "tenant": "acme", "card": card}, index / 16))
        if card < "card-3":
            records.append(("labels", {"id": index, "tenant": "acme", "label": True}, index / 16 + 0.1))
    records.sort(key=itemgetter(2))
    job_settings = {"default_label": False, "label_after": 1, "entities": "card", "columns": "card=ignore"}
    job = SimulatedJob(tmp_path, **LATE_LABELS | NO_CACHE | job_settings).send_micro_batches(records, [150, 300])
    expected_labels = [value["card"] < "card-3" for topic, value, _ in records if topic == "events"]
    assert [prediction["prediction"] for prediction in job.predictions[-50:]] == expected_labels[-50:]


def test_keys_with_the_same_ids_get_their_own_labels_and_a_label_without_a_key_is_dead_lettered(tmp_path):
    job = SimulatedJob(tmp_path, **LATE_LABELS)
    job.send_events([{"id": index, "tenant": tenant, "amount": 1} for tenant in "ab" for index in range(16)])
    labels = [{"id": index, "tenant": tenant, "label": tenant} for tenant in "ab" for index in range(16)]
    job.send_records([("labels", label, 0) for label in [{"id": 0, "label": "c"}, *labels]])
    labels_by_key = {key: LiquidClassifier.from_bytes(data).labels for key, data in job.read_models().items()}
    assert labels_by_key == {"a": ("a",), "b": ("b",)}
    (dead_letter,) = job.dead_letters
    assert (dead_letter["topic"], dead_letter["offset"], dead_letter["key"]) == ("labels", 0, None)
    assert "the key is missing (key_field is 'tenant')" in dead_letter["reason"]


def test_event_that_the_aggregates_refuse_is_dead_lettered_with_its_features(tmp_path):
    event = {"tenant": "acme", "card": "a", "time": "not a time"}
    job = SimulatedJob(tmp_path, entities="card", time_field="time").send_events([event])
    (dead_letter,) = job.dead_letters
    assert (dead_letter["key"], dead_letter["code"]) == ("acme", "invalid")
    assert json.loads(dead_letter["value"]) == [{"id": None, "x": event, "y": None}]


def test_keys_take_the_aggregate_settings_of_a_saved_model(tmp_path):
    aggregates = WindowAggregates(["channel"], time_field=None)
    (tmp_path / "initial").write_bytes(aggregates.to_bytes(LiquidClassifier(seed=0)))
    events = generate_events(16, tenants=["acme"], labelled_fraction=1)
    job = SimulatedJob(tmp_path / "models", start_from=tmp_path / "initial").send_events(events)
    expected_job = SimulatedJob(tmp_path / "expected", entities="channel").send_events(events)
    assert len(LiquidClassifier.from_bytes(job.read_models()["acme"]).kinds) > 2
    assert job.read_models() == expected_job.read_models()


def test_state_holds_only_the_blobs_of_the_latest_snapshot(tmp_path):
    job = SimulatedJob(tmp_path, **LATE_LABELS, max_waiting_bytes=8000)
    job.send_micro_batches(generate_records(0), [60, 120])
    (snapshot,) = job.tester.peekValueState("snapshot", "acme")
    stored_digests = {digest for (digest,) in job.tester.peekMapState("blobs", "acme")}
    assert stored_digests == parse_snapshot_metadata(snapshot).blob_digests


def test_cached_state_is_used_unless_spark_has_restored_an_earlier_one(tmp_path, monkeypatch):
    events = generate_events(48, tenants=["acme"], labelled_fraction=1)
    job = SimulatedJob(tmp_path).send_events(events[:20])
    snapshot = job.tester.peekValueState("snapshot", "acme")
    blobs = copy.copy(job.tester.peekMapState("blobs", "acme"))
    with monkeypatch.context() as patch:
        patch.setattr(KeyedTrainerState, "from_bytes", None)
        job.send_events(events[20:40])
    job.tester.updateValueState("snapshot", "acme", snapshot)
    job.tester.updateMapState("blobs", "acme", blobs)
    job.send_events(events[20:40]).send_events(events[40:])
    assert job.read_models() == export_models(run_library_loop(events)[0])


def test_missing_blob_fails_the_task(tmp_path):
    events = generate_events(20, tenants=["acme"], labelled_fraction=1)
    job = SimulatedJob(tmp_path, **NO_CACHE).send_events(events)
    job.tester.deleteState("blobs", "acme")
    with pytest.raises(FatalError, match="lacks a part of the state of the key 'acme'"):
        job.send_events(events)
