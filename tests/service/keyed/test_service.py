"""Running services with a model per key."""

import json
import time
from pathlib import Path

import pandas as pd
import pytest

from liquid_service.checkpoints.snapshot_directory import load_file_aggregates
from liquid_service.cli import main
from liquid_service.client import encode_arrow
from liquid_service.serving.api import key_routes
from liquid_service.training import keyed_updater
from liquid_stream import LiquidClassifier, SnapshotError, WindowAggregates
from tests.service.harness import LONG_LEASE_SECONDS, SHORT_LEASE_SECONDS, list_snapshot_files, wait_for_fatal_error
from tests.service.keyed.tenants import (
    PROBE_LABELS,
    PROBE_ROWS,
    assert_serves_model,
    generate_batch,
    learn_batches,
    train_reference_model,
)

BATCHES = [generate_batch(seed) for seed in range(4)]
FAST_SNAPSHOTS = {"snapshot_bytes_per_second": 10**9, "keep_snapshots": 100}


def export_key(service, key):
    return service.get("/keys/export", params={"key": key}).raise_for_status().content


def wait_for_listed_snapshot(service, **expected):
    """Wait until /snapshots has an entry whose fields equal `expected`, and return it."""

    def find_snapshot():
        snapshots = service.get("/snapshots").json()["snapshots"]
        return next((snapshot for snapshot in snapshots if expected.items() <= snapshot.items()), None)

    return service.wait_until(find_snapshot, f"a snapshot with {expected}")


def predict_rows(service, rows, **options):
    return service.post_and_parse("/predict", {"X": rows, **options})


@pytest.mark.parametrize("shared_model", [False, True])
def test_service_equals_the_library_through_a_restart(start_service, shared_model):
    settings = {"key_field": "tenant", "shared_model": shared_model}
    service = start_service(**settings)
    learn_batches(service, BATCHES[:2])
    service.stop()
    service = start_service(state_dir=service.state_dir, **settings)
    learn_batches(service, BATCHES[2:3])
    X, y = BATCHES[3]
    service.post_and_parse("/learn", encode_arrow(pd.DataFrame(X), y))

    reference = train_reference_model(BATCHES, shared_model)
    assert_serves_model(service, reference)
    assert export_key(service, "core") == reference.export_key("core")
    assert predict_rows(service, PROBE_ROWS)["predictions"] == PROBE_LABELS
    assert set(predict_rows(service, PROBE_ROWS[:2])["labels"]) == {"low", "high"}
    new_key_response = predict_rows(service, [{"tenant": "new", "amount": 2}])
    assert bool(new_key_response["labels"]) == shared_model
    assert service.get_status()["keys"] == 3

    response = predict_rows(service, PROBE_ROWS, abstain=1, reasons=3)
    assert response["predictions"] == [None] * 6
    assert [[reason["column"] for reason in reasons] for reasons in response["reasons"]] == [["amount"]] * 6


def test_initial_model_and_decision_settings_apply_to_every_key(start_service, tmp_path):
    X, y = generate_batch(0, tenants=("acme",))
    initial_model = LiquidClassifier(seed=0)
    initial_model.learn_many([{"amount": row["amount"]} for row in X], y)
    initial_model.save(tmp_path / "initial.liquid")
    settings = {"key_field": "tenant", "start_from": tmp_path / "initial.liquid", "columns": "note=ignore"}
    settings |= {"threshold": 0, "positive": "high"}
    service = start_service(**settings)
    service.post_and_parse("/learn", {"X": X, "y": y})
    service.wait_for_status(keys=1)
    service.stop()

    service = start_service(state_dir=service.state_dir, **settings)
    rows = [{"tenant": "acme", "amount": -2}, {"tenant": "new", "amount": -2}]
    assert predict_rows(service, rows)["predictions"] == ["high", "high"]
    assert predict_rows(service, rows, threshold=0.5)["predictions"] == ["low", "low"]
    assert predict_rows(service, [])["predictions"] == []
    with pytest.raises(SnapshotError, match="has a model per key"):
        load_file_aggregates(list_snapshot_files(service)[0])


def test_invalid_requests_are_refused_with_their_cause(start_service):
    service = start_service(key_field="tenant", max_keys=3, max_classes=2, **FAST_SNAPSHOTS)
    learn_batches(service, BATCHES[:1])
    row = {"tenant": "acme", "amount": 1}
    cases = [
        ("/learn", {"X": [row, {"amount": 1}], "y": ["low", "low"]}, 422, "in row 1: the key is missing"),
        ("/learn", {"x": {"tenant": "new"}, "y": "low"}, 413, "max_keys=3"),
        ("/learn", {"x": row, "y": "third"}, 413, "classes"),
        ("/learn", {"x": row, "y": "low", "observe": True}, 422, '"observe" is not supported'),
        ("/learn", {"x": row, "y": "low", "keys": "acme"}, 422, 'the field "keys" needs key_field, and goes only'),
        ("/predict", {"x": {"amount": 1}}, 422, "key_field is 'tenant'"),
        ("/predict", {"x": row, "worth_labelling": 1}, 422, '"worth_labelling" is not supported'),
        ("/keys/delete", {"key": ""}, 422, "the key is missing"),
        ("/keys/rollback", {"key": "acme", "snapshot": 999}, 404, "there is no snapshot 999"),
        ("/keys/rollback", {"key": "acme", "snapshot": 1}, 404, "snapshot 1 has no model for the key 'acme'"),
        ("/keys/inspect?key=new", None, 404, "there is no model for the key 'new'"),
        ("/keys/export?key=new", None, 404, "there is no model for the key 'new'"),
        ("/model", None, 409, "GET /keys/export"),
    ]
    service.wait_for_snapshot()
    for path, body, status_code, expected_text in cases:
        response = service.get(path) if body is None else service.post(path, json=body)
        assert response.status_code == status_code, (path, response.text)
        assert expected_text in response.json()["error"]
    assert "/keys/delete" in service.get("/openapi.json").json()["paths"]

    service.post_and_parse("/learn", {"X": [{"tenant": "new"}, row, row], "y": ["low", "third", "low"]})
    status = service.wait_for_status(rows_learned=61)
    assert (status["rejected"], status["keys"]) == (2, 3)


def test_key_routes_require_the_teach_token(start_service):
    service = start_service(key_field="tenant", teach_token="teach", predict_token="predict")
    for path in "/keys", "/keys/inspect?key=a", "/keys/export?key=a":
        assert service.get(path, token="predict").status_code == 401
    for path in "/keys/delete", "/keys/rollback":
        assert service.post(path, json={"key": "a"}, token="predict").status_code == 401


def test_commands_list_inspect_export_roll_back_and_delete_one_key(start_service, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(key_routes, "MAX_LISTED_KEYS", 2)
    service = start_service(key_field="tenant", **FAST_SNAPSHOTS)

    def run_command(*arguments):
        assert main(["keys", *map(str, arguments), "--url", service.url]) == 0
        return capsys.readouterr().out

    learn_batches(service, BATCHES[:2])
    snapshot_id = service.wait_for_snapshot()["id"]
    learn_batches(service, BATCHES[2:])
    listed_fields = [line.split() for line in run_command("list").splitlines()[1:]]
    assert [(fields[0], fields[-1]) for fields in listed_fields] == [("80", "acme"), ("80", "bolt"), ("80", "core")]
    details = json.loads(run_command("inspect", "core"))
    assert (set(details["labels"]), details["columns"]) == ({"cold", "warm"}, {"amount": "number"})
    run_command("export", "core", tmp_path / "core.liquid")
    assert LiquidClassifier.load(tmp_path / "core.liquid").predict_one({"amount": 2}) == "warm"

    run_command("rollback", "bolt", snapshot_id)
    reference = train_reference_model(BATCHES)
    reference.import_key("bolt", train_reference_model(BATCHES[:2]).export_key("bolt"))
    assert_serves_model(service, reference)

    # The command is in the log, so relearning from before it repeats it.
    service.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "relearn"})
    assert_serves_model(service, reference)

    service.wait_for_snapshot()
    core_models = export_key(service, "core"), train_reference_model(BATCHES[:2]).export_key("core")
    run_command("delete", "core")
    reference.delete_key("core")
    assert_serves_model(service, reference)
    service.stop()
    for path in filter(Path.is_file, service.state_dir.rglob("*")):
        assert not any(model in path.read_bytes() for model in core_models)
        assert b'"tenant":"core"' not in path.read_bytes()


def test_other_keys_roll_back_to_before_a_deletion(start_service):
    service = start_service(key_field="tenant", **FAST_SNAPSHOTS)
    learn_batches(service, BATCHES[:1])
    snapshot_id = service.wait_for_snapshot()["id"]
    learn_batches(service, BATCHES[1:2])
    service.post_and_parse("/keys/delete", {"key": "core"})
    wait_for_listed_snapshot(service, id=snapshot_id, has_only_models=True)

    assert service.post("/keys/rollback", json={"key": "core", "snapshot": snapshot_id}).status_code == 404
    response = service.post("/rollback", json={"snapshot": snapshot_id, "mode": "relearn"})
    assert response.status_code == 409
    assert "cannot relearn from before the deletion of a key" in response.json()["error"]
    service.post_and_parse("/keys/rollback", {"key": "acme", "snapshot": snapshot_id})
    service.wait_for_status(rows_learned=60)
    assert export_key(service, "acme") == train_reference_model(BATCHES[:1]).export_key("acme")

    service.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "skip"})
    batch = generate_batch(4, tenants=("acme",))
    learn_batches(service, [batch])
    reference = train_reference_model([BATCHES[0], batch])
    reference.delete_key("core")
    assert_serves_model(service, reference)


def test_rollback_of_all_keys_skips_the_later_messages(start_service):
    service = start_service(key_field="tenant", **FAST_SNAPSHOTS)
    learn_batches(service, BATCHES[:1])
    snapshot_id = service.wait_for_snapshot()["id"]
    learn_batches(service, BATCHES[1:2])
    service.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "skip"})
    learn_batches(service, BATCHES[2:3])
    assert_serves_model(service, train_reference_model([BATCHES[0], BATCHES[2]]))


def test_served_rows_are_learned_with_the_aggregates_of_their_key(start_service, tmp_path):
    service = start_service(key_field="tenant", entities="card", windows="1h")
    for index, (X, y) in enumerate(BATCHES[:2]):
        ids = [f"{index}-{position // 3}" for position in range(len(y))]  # all three keys have each id
        predict_rows(service, [row | {"card": row["tenant"] + "-card"} for row in X], ids=ids)
        service.post_and_parse("/label", {"ids": ids, "y": y, "keys": [row["tenant"] for row in X]})
        service.wait_for_status(rows_learned=60 * (index + 1))

    (tmp_path / "acme.liquid").write_bytes(export_key(service, "acme"))
    aggregates = WindowAggregates.load(tmp_path / "acme.liquid")
    assert aggregates.entity_count == 1
    columns = LiquidClassifier.load(tmp_path / "acme.liquid").kinds
    assert set(aggregates.feature_names) & set(columns)
    assert not any("warm" in column for column in columns)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({}, "the setting key_field is None, but the snapshot was trained with tenant"),
        ({"key_field": "tenant", "shared_model": True}, "the setting shared_model is True"),
        ({"key_field": "tenant", "abstain": 0.5}, "with key_field, abstain cannot change"),
    ],
)
def test_changed_setting_stops_the_service(start_service, settings, expected_message):
    service = start_service(key_field="tenant")
    service.wait_for_snapshot()
    service.stop()
    assert expected_message in wait_for_fatal_error(start_service(state_dir=service.state_dir, **settings))


def test_events_are_learned_once_through_a_kill_and_reach_the_replica(
    start_service, start_service_process, broker, topic, monkeypatch
):
    monkeypatch.setattr(keyed_updater, "IDLE_STEP_SECONDS", 0.1)
    broker.create_topic(topic)
    settings = {"kafka": broker.address, "topic": topic, "label_field": "label", "key_field": "tenant"}
    settings |= FAST_SNAPSHOTS | {"entities": "card", "windows": "1h"}
    probe_rows = [row | {"card": "new"} for row in PROBE_ROWS]
    timestamp = time.time()

    def send_events(batch):
        events = [
            row | {"card": f"c{index}", "label": label} for index, (row, label) in enumerate(zip(*batch, strict=True))
        ]
        broker.produce_records((topic, event, timestamp) for event in events)

    send_events(BATCHES[0])
    trainer = start_service_process(**settings)
    trainer.wait_for_status(rows_learned=60)
    replica = start_service(**settings, role="replica")
    replica.wait_for_status(rows_learned=60)
    send_events(BATCHES[1])
    trainer.kill()
    send_events(BATCHES[2])

    successor = start_service(**settings, lease_seconds=SHORT_LEASE_SECONDS)  # its state directory is empty
    successor.wait_for_status(role="trainer", rows_learned=180)
    replica.wait_for_status(rows_learned=180)
    assert [summary["rows_learned"] for summary in replica.get("/keys").json()["keys"]] == [60, 60, 60]
    assert predict_rows(replica, probe_rows)["predictions"] == PROBE_LABELS
    assert export_key(replica, "bolt") == export_key(successor, "bolt")

    snapshot_id = replica.get_status()["snapshot"]["id"]
    successor.wait_until(lambda: (successor.get_status()["snapshot"] or {"id": 0})["id"] >= snapshot_id, "the file")
    saved_model = export_key(successor, "core")
    learn_batches(successor, [([row | {"card": "new"} for row in BATCHES[3][0]], BATCHES[3][1])])
    successor.post_and_parse("/keys/rollback", {"key": "core", "snapshot": snapshot_id})
    replica.wait_for_status(rows_learned=220)
    restored_model = LiquidClassifier.from_bytes(export_key(replica, "core"))
    assert restored_model.to_bytes() == LiquidClassifier.from_bytes(saved_model).to_bytes()

    replica.post_and_parse("/keys/delete", {"key": "bolt"})
    replica.wait_for_status(keys=2, rows_learned=140)
    assert predict_rows(replica, probe_rows)["predictions"] == ["low", "high", None, None, "cold", "warm"]


def test_shared_model_and_key_history_survive_a_failover(start_service, kafka_settings):
    settings = kafka_settings | FAST_SNAPSHOTS | {"key_field": "tenant", "shared_model": True}
    trainer = start_service(**settings)
    learn_batches(trainer, BATCHES[:1])
    standby = start_service(**settings, lease_seconds=LONG_LEASE_SECONDS)
    replica = start_service(**settings, role="replica")
    snapshot_id = wait_for_listed_snapshot(standby, rows_learned=60)["id"]
    learn_batches(trainer, BATCHES[1:2])
    trainer.post_and_parse("/keys/delete", {"key": "core"})
    wait_for_listed_snapshot(standby, id=snapshot_id, has_only_models=True)
    trainer.stop()

    standby.wait_for_status(role="trainer")
    standby.post_and_parse("/keys/rollback", {"key": "acme", "snapshot": snapshot_id})
    standby.wait_for_status(rows_learned=60)
    learn_batches(standby, BATCHES[2:3])
    reference = train_reference_model(BATCHES[:2], shared=True)
    reference.delete_key("core")
    reference.import_key("acme", train_reference_model(BATCHES[:1], shared=True).export_key("acme"))
    reference.learn_many(*BATCHES[2])
    assert_serves_model(standby, reference)
    replica.wait_for_status(model_version=standby.get_status()["model_version"])
    assert_serves_model(replica, reference)
    assert predict_rows(replica, PROBE_ROWS)["predictions"] == PROBE_LABELS
