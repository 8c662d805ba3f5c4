"""The record processor with a model per key."""

from compression import zstd

import msgspec
import pytest

from liquid_service.join import buffer
from liquid_service.messages import EventReader
from liquid_service.messages.row_keys import hash_key
from liquid_service.settings import Settings
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.training import output
from liquid_stream.keyed.key_model import KeyModel
from tests.service.keyed.tenants import PROBE_LABELS, PROBE_ROWS, KeyedHarness, generate_batch

AGGREGATE_SETTINGS = {"entities": "card", "windows": "1h"}


def create_labelled_events(seed, row_count=60, **options):
    X, y = generate_batch(seed, row_count, **options)
    return [("events", row | {"label": label}, 0) for row, label in zip(X, y, strict=True)]


def create_late_label_records(row_count=180):
    """Return 20 events a second on five cards. Each label follows its event by a second, and has no key."""
    X, y = generate_batch(0, row_count)
    events = [("events", row | {"id": index, "card": f"c{index % 5}"}, index / 20) for index, row in enumerate(X)]
    labels = [("labels", {"id": index, "label": label}, index / 20 + 1.01) for index, label in enumerate(y)]
    return sorted(events + labels, key=lambda record: record[2])


def get_row_counts(view):
    return {key: statistics.rows_learned for key, statistics in view.keys.statistics.items()}


def get_probabilities(harness):
    return sorted((prediction.id, prediction.probabilities) for prediction in harness.predictions)


def export_keys(view):
    return {key: view.keys.export_key(key) for key in view.keys.statistics}


@pytest.mark.parametrize("shared_model", [False, True])
def test_late_labels_and_aggregates_give_identical_models_after_restarts(tmp_path, shared_model):
    records = create_late_label_records()
    settings = AGGREGATE_SETTINGS | {"shared_model": shared_model}
    uninterrupted = KeyedHarness(tmp_path / "uninterrupted", **settings)
    uninterrupted.send_records(records)
    restarted = KeyedHarness(tmp_path / "restarted", key_threads=1, max_key_memory_bytes=10**6, **settings)
    for start in range(0, len(records), 130):
        restarted.send_records(records[start : start + 130])
        restarted.restart()

    view = restarted.finish_step()
    assert get_row_counts(view) == {"acme": 60, "bolt": 60, "core": 60}
    assert export_keys(view) == export_keys(uninterrupted.finish_step())
    assert get_probabilities(restarted) == get_probabilities(uninterrupted)
    assert restarted.rejections == []
    predictions = {int(prediction.id): prediction for prediction in restarted.predictions}
    _, y = generate_batch(0, 180)
    assert sum(predictions[index].prediction == y[index] for index in range(150, 180)) >= 28
    assert set(predictions[179].labels) == {"cold", "warm"}


@pytest.mark.parametrize(("shared_model", "expected_count"), [(False, 1), (True, 2)])
def test_aggregates_are_isolated_unless_the_model_is_shared(tmp_path, shared_model, expected_count):
    harness = KeyedHarness(tmp_path, shared_model=shared_model, **AGGREGATE_SETTINGS)
    tenants_and_labels = ("acme", "fraud"), ("bolt", "paid"), ("bolt", "paid")
    harness.send_records(
        ("events", {"tenant": tenant, "card": "c1", "label": label}, 0) for tenant, label in tenants_and_labels
    )
    features = harness.state.model.partial_step[-1].features
    assert features["count by card, 1h"] == pytest.approx(expected_count)
    assert any("fraud" in name for name in features) == shared_model


def test_rows_that_waited_before_the_aggregates_were_configured_are_learned(tmp_path):
    records = create_late_label_records(60)
    harness = KeyedHarness(tmp_path)
    harness.send_records(records[:30])
    harness.settings = KeyedHarness(tmp_path, **AGGREGATE_SETTINGS).settings
    harness.restart()
    harness.send_records(records[30:])
    assert get_row_counts(harness.finish_step()) == {"acme": 20, "bolt": 20, "core": 20}
    assert harness.get_view().keys.aggregates.get_aggregates("acme").entity_count == 5


def test_invalid_rows_of_one_key_do_not_affect_other_rows(tmp_path):
    harness = KeyedHarness(tmp_path, max_keys=3, max_classes=2)
    invalid_events = [
        {"tenant": "acme", "amount": 1, "label": "third"},
        {"tenant": "late", "amount": 1, "label": "low"},
        {"amount": 1, "label": "low"},
        {"tenant": ["acme"], "amount": 1},
    ]
    harness.send_records(create_labelled_events(0))
    harness.send_records([("events", event, 0) for event in invalid_events] + create_labelled_events(1))

    view = harness.finish_step()
    assert get_row_counts(view) == {"acme": 40, "bolt": 40, "core": 40}
    assert view.keys.classifier.explain_many(PROBE_ROWS).predictions == PROBE_LABELS
    assert len(harness.rejections) == 4
    for expected_text in "the key 'acme'", "max_keys=3", "the key is missing", "the key is a list":
        assert sum(expected_text in reason for reason in harness.rejections) == 1, harness.rejections


def test_one_key_cannot_fill_the_label_table_of_the_others(tmp_path):
    harness = KeyedHarness(tmp_path, max_classes=2)
    harness.send_records(("events", {"id": index, "tenant": "acme", "label": index}, 0) for index in range(30))
    harness.restart()
    harness.send_records([("events", {"id": "a", "tenant": "acme", "label": "new"}, 0)])
    harness.send_records([("events", {"id": "b", "tenant": "bolt"}, 0), ("labels", {"id": "b", "label": "new"}, 0)])
    assert get_row_counts(harness.finish_step()) == {"acme": 2, "bolt": 1}
    assert len(harness.rejections) == 29


def test_unexpected_exceptions_of_one_key_reject_only_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_CONSECUTIVE_FAULTS", 2)
    predict_learn = KeyModel.predict_learn

    def fail_after_learning(self, examples, *arguments):
        verdict = predict_learn(self, examples, *arguments)
        if "fatal" in examples.labels:
            raise ZeroDivisionError
        return verdict

    monkeypatch.setattr(KeyModel, "predict_learn", fail_after_learning)
    harness = KeyedHarness(tmp_path)
    harness.faults.record_fault(None, 0, ZeroDivisionError())
    events = create_labelled_events(0, 24)
    harness.send_records([*events[:20], *[("events", {"tenant": "bolt", "label": "fatal"}, 0)] * 2, *events[20:]])

    view = harness.finish_step()
    assert get_row_counts(view) == {"acme": 8, "bolt": 8, "core": 8}
    assert set(view.keys.classifier.inspect_key("bolt").labels) == {"low", "high"}
    assert harness.rejections == ["the key 'bolt': processing failed unexpectedly with ZeroDivisionError()"] * 2


@pytest.mark.parametrize("is_label_early", [False, True])
def test_keys_that_share_an_id_get_their_own_labels(tmp_path, is_label_early):
    harness = KeyedHarness(tmp_path)
    tenants = "acme", "bolt", "core"
    events = [("events", {"id": 1, "tenant": tenant, "amount": 1}, 0) for tenant in tenants]
    labels = [("labels", {"id": 1, "tenant": tenant, "label": f"of {tenant}"}, 0) for tenant in reversed(tenants)]
    harness.send_records(labels if is_label_early else events)
    harness.restart()
    harness.send_records(events if is_label_early else labels)
    harness.send_records(events + labels)  # redeliveries

    view = harness.finish_step()
    assert get_row_counts(view) == dict.fromkeys(tenants, 1)
    assert [view.keys.classifier.inspect_key(tenant).labels for tenant in tenants] == [(f"of {t}",) for t in tenants]
    assert harness.rejections == []


def test_label_without_a_key_is_rejected_only_if_its_id_is_ambiguous(tmp_path):
    harness = KeyedHarness(tmp_path)
    harness.send_records(
        [
            ("events", {"id": 0, "tenant": "core", "amount": 1}, 0),
            ("events", {"id": 1, "tenant": "acme", "amount": 1}, 0),
            ("events", {"id": 1, "tenant": "bolt", "amount": 2}, 0),
            ("events", {"id": 0, "label": "of core"}, 0),
            ("labels", {"id": 1, "label": "of either"}, 0),
            ("events", {"id": 1, "tenant": "bolt", "amount": 2, "label": "of bolt"}, 0),
            ("labels", {"id": 1, "tenant": "acme", "label": "of acme"}, 0),
        ]
    )
    view = harness.finish_step()
    for tenant in "acme", "bolt", "core":
        assert view.keys.classifier.inspect_key(tenant).labels == (f"of {tenant}",)
    assert harness.rejections == ["several keys have a row with the id '1': send the key with the label"]


def test_deletion_erases_the_model_the_waiting_rows_and_the_aggregates(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "SEGMENT_BYTES", 2000)
    harness = KeyedHarness(tmp_path, **AGGREGATE_SETTINGS)
    records = create_late_label_records(240)
    harness.send_records(records[:400])
    join = harness.state.model.join
    assert any(segment.digests for segment in join.buffer.export_state().segments)
    before = harness.finish_step()
    kept_models = {key: data for key, data in export_keys(before).items() if key != "bolt"}

    view = harness.delete_key("bolt")
    assert export_keys(view) == kept_models
    assert view.keys.aggregates.get_aggregates("bolt") is None
    assert view.keys.aggregates.get_aggregates("acme").entity_count == 5
    harness.restart()
    stored_bytes = b""
    for segment in harness.state.model.join.buffer._segments:
        if segment.digests:
            stored_bytes += b"".join(map(zstd.decompress, segment.read_content(harness.blob_store).blocks))
        stored_bytes += msgspec.msgpack.encode(segment.rows)
        assert hash_key("bolt") not in segment.references
    assert b"acme" in stored_bytes
    assert b"bolt" not in stored_bytes

    harness.send_records(record for record in records[400:] if record[1].get("tenant") != "bolt")
    assert get_row_counts(harness.finish_step()) == {"acme": 80, "core": 80}
    assert harness.rejections == []
    harness.delete_key("bolt")
    assert harness.rejections == ["there is nothing to delete for the key 'bolt'"]


def test_snapshot_writes_only_the_keys_that_changed(tmp_path):
    harness = KeyedHarness(tmp_path, **AGGREGATE_SETTINGS)

    def create_snapshot(events):
        harness.send_records((topic, event | {"card": "c1"}, seconds) for topic, event, seconds in events)
        harness.finish_step()
        return harness.state.create_snapshot(1)

    first = create_snapshot(create_labelled_events(0))
    assert create_snapshot([]).blob_digests == first.blob_digests
    second = create_snapshot(create_labelled_events(1, tenants=("acme",)))
    assert len(second.blob_digests - first.blob_digests) == 3  # its model, its aggregates and its shard of the index
    harness.blob_store.delete_unused(set())
    assert {path.name for path in tmp_path.iterdir()} == second.blob_digests


def test_damaged_model_is_reported_and_the_other_keys_load(tmp_path):
    harness = KeyedHarness(tmp_path)
    harness.send_records(create_labelled_events(0))
    model_bytes = harness.finish_step().keys.export_key("bolt")
    snapshot = harness.state.create_snapshot(1)
    (path,) = [path for path in tmp_path.iterdir() if path.read_bytes().endswith(model_bytes)]
    path.write_bytes(b"damaged")

    state = KeyedTrainerState.from_bytes(snapshot.data, harness.settings)
    assert not state.open_models(harness.blob_store)
    assert state.model.models.statistics.keys() == {"acme", "core"}


@pytest.mark.parametrize(
    ("settings", "value", "expected_row"),
    [
        ({"key_field": "tenant"}, b'{"Tenant": 7, "a": 1}', {"tenant": 7, "a": 1}),
        ({"key_field": "account.id"}, b'{"account": {"id": 7}}', {"account.id": 7, "account": {}}),
        ({"key_field": "@key"}, b'{"a": 1}', {"@key": "acme", "a": 1}),
        ({"key_field": "after.t", "features_field": "after"}, b'{"after": {"t": 7}}', {"t": 7}),
        ({"key_field": "source.db", "features_field": "after"}, b'{"source":{"db":7},"after":{}}', {"source.db": 7}),
    ],
)
def test_key_is_read_from_any_part_of_the_record(settings, value, expected_row):
    reader = EventReader(Settings(kafka="127.0.0.1:1", label_field="label", **settings))
    assert reader.read_events(value, b"acme", labels_only=False).events[0].row == expected_row


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"shared_model": True}, "shared_model needs key_field"),
        ({"key_field": "@key"}, "key_field @key needs label_field"),
        ({"kafka": "127.0.0.1:1", "label_field": "y", "key_field": "y"}, "key_field must differ"),
    ],
)
def test_inconsistent_key_settings_are_refused(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Settings(**settings)
