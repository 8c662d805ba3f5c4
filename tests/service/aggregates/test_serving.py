"""Window aggregates in running services."""

import time

import pandas as pd
import pytest

from liquid_service.cli import main
from liquid_service.state import aggregate_store
from liquid_stream import LiquidClassifier, WindowAggregates
from tests.service.card_payments import AGGREGATE_SETTINGS, LibraryReference, create_records
from tests.service.processor_harness import DAY

RECORDS = create_records(day_count=3)
PROBE_ROWS = [value | {"created_at": "2026-01-04T01:00:00"} for topic, value, _ in RECORDS[:60] if topic == "events"]


@pytest.fixture(autouse=True)
def use_small_segments(monkeypatch):
    monkeypatch.setattr(aggregate_store, "SEGMENT_BYTES", 20_000)


def compute_probabilities(records):
    reference = LibraryReference(records)
    rows = [{name: value for name, value in row.items() if name != "id"} for row in PROBE_ROWS]
    return reference.train_model().predict_proba_many(reference.aggregates.get_features(rows)).to_numpy().tolist()


def wait_for_probabilities(service, expected):
    def is_expected():
        return service.post("/predict", json={"X": PROBE_ROWS}).json().get("probabilities") == expected

    service.wait_until(is_expected, "the library's probabilities")


def test_all_processes_predict_like_the_library_through_failover_and_rollback(start_service, broker, topic):
    names = {"topic": f"{topic}-events", "label_topic": f"{topic}-labels"}
    with broker.open_admin_client() as admin:
        for name in names.values():
            broker.cluster.ensure_topic(admin, name, 1, retention_ms=-1)
    settings = names | {"kafka": broker.address, "id_field": "id", "label_field": "label", "keep_snapshots": 100}
    settings["snapshot_bytes_per_second"] = 10**9
    start_timestamp = round(time.time()) - 10 * DAY

    def send_records(records):
        broker.produce_records(
            (f"{topic}-{name}", value, start_timestamp + seconds) for name, value, seconds in records
        )

    first_part = RECORDS[:1200]
    send_records(first_part)
    trainer = start_service(**settings, **AGGREGATE_SETTINGS)
    expected = compute_probabilities(first_part)
    wait_for_probabilities(trainer, expected)
    replica = start_service(**settings, role="replica")
    wait_for_probabilities(replica, expected)
    trainer.stop()

    successor = start_service(**settings)  # its state directory is empty, and it has no setting for the aggregates
    successor.wait_for_status(role="trainer")
    snapshot_id = successor.wait_for_snapshot()["id"]
    successor.stop()
    send_records(RECORDS[len(first_part) :])  # while no trainer runs, so that the topics are merged in time order
    successor = start_service(**settings, state_dir=successor.state_dir)
    expected = compute_probabilities(RECORDS)
    for service in successor, replica:
        wait_for_probabilities(service, expected)

    successor.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "skip"})
    later_events = [record for record in RECORDS[len(first_part) :] if record[0] == "events"]
    expected = compute_probabilities(first_part + later_events)
    for service in successor, replica:
        wait_for_probabilities(service, expected)


def test_http_rows_are_learned_with_the_aggregates_that_they_were_served_with(start_service):
    service = start_service(entities="card", time_field="time")
    rows = [{"card": "c", "time": 0, "amount": amount} for amount in (10, 30)]
    service.post_and_parse("/predict", {"X": rows})
    request = service.node.log.append_message
    delayed_messages = []

    def delay_message(body, key=None):
        delayed_messages.append(body)
        return request(b'{"ids": [], "y": []}')

    service.node.log.append_message = delay_message
    service.post_and_parse("/predict", {"X": rows, "ids": [1, 2]})
    service.node.log.append_message = request
    service.post_and_parse("/predict", {"X": rows, "ids": [3, 4]})
    request(delayed_messages[0]).result()
    service.post_and_parse("/label", {"ids": [3, 4, 1, 2], "y": [False, True] * 2})
    service.wait_for_status(rows_learned=4)

    features = WindowAggregates("card", "time").add_events(rows)
    expected_model = LiquidClassifier(seed=0)
    expected_model.learn_many(features * 2, [False, True] * 2)
    data = service.get("/model").content
    assert (
        LiquidClassifier.from_bytes(data)
        .predict_proba_many(features)
        .equals(expected_model.predict_proba_many(features))
    )
    assert WindowAggregates.from_bytes(data).transform_one(rows[0])["count by card, 1d"] == 4


def test_learned_batches_reach_every_reader_and_a_rollback_removes_them(start_service, tmp_path, capsys):
    service = start_service(**AGGREGATE_SETTINGS, keep_snapshots=100)
    events = [{name: item for name, item in value.items() if name != "id"} for _, value, _ in RECORDS[:300]]
    labels = [event["amount"] > 100 for event in events]
    pipeline = WindowAggregates(["card_id", "merchant_id"], "created_at") | LiquidClassifier(seed=0)
    for start in 0, 100:
        service.post_and_parse("/learn", {"X": events[start : start + 100], "y": labels[start : start + 100]})
        pipeline.learn_many(events[start : start + 100], labels[start : start + 100])
    service.wait_for_status(rows_learned=200)
    snapshot_id = service.wait_for_snapshot()["id"]
    service.post_and_parse("/learn", {"X": events[200:], "y": [True] * 100})
    service.wait_for_status(rows_learned=300)
    service.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "skip"})
    service.wait_for_status(rows_learned=200, lag=0)
    invalid_response = service.post("/learn", json={"x": events[0] | {"created_at": "soon"}, "y": True})
    assert invalid_response.status_code == 422

    expected = pipeline[1].predict_proba_many(pipeline[0].get_features(events[200:])).to_numpy().tolist()
    response = service.post_and_parse("/predict", {"X": events[200:], "reasons": 50})
    assert response["probabilities"] == expected
    assert "amount / mean(amount) by card_id, 30d" in {
        reason["column"] for row in response["reasons"] for reason in row
    }

    inputs = service.get("/v2/models/liquid").json()["inputs"]
    assert {tensor["name"] for tensor in inputs} == events[0].keys()
    tensors = [
        {"name": name, "shape": [1], "datatype": "FP64" if name == "amount" else "BYTES", "data": [value]}
        for name, value in events[200].items()
    ]
    request = {"inputs": tensors, "outputs": [{"name": "probabilities"}]}
    assert service.post_and_parse("/v2/models/liquid/infer", request)["outputs"][0]["data"] == expected[0]

    (tmp_path / "model.liquid").write_bytes(service.get("/model").content)
    successor = start_service(start_from=tmp_path / "model.liquid")
    assert successor.post_and_parse("/predict", {"X": events[200:]})["probabilities"] == expected

    service.stop()
    pd.DataFrame(events[200:]).to_csv(tmp_path / "events.csv", index=False)
    output_path = tmp_path / "predictions.csv"
    arguments = [tmp_path / "events.csv", "--snapshot", service.state_dir, "--probabilities", "--output", output_path]
    assert main(["predict", *map(str, arguments)]) == 0
    assert pd.read_csv(output_path)["p(True)"].tolist() == pytest.approx(
        pipeline.predict_proba_many(events[200:])[True].tolist(), abs=1e-6
    )
    assert "later events" not in capsys.readouterr().err
