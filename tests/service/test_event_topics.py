"""Event topics in a user-defined format, against a real broker."""

import json
import time
from contextlib import closing

import numpy as np
import pytest

from liquid_service.client import encode_json
from liquid_stream import LiquidClassifier
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    generate_labelled_rows,
    train_reference_model,
    train_reference_model_on_events,
)
from tests.service.harness import LONG_LEASE_SECONDS, ZERO_JOIN_COUNTS, corrupt_file, wait_for_fatal_error

DAY = 86_400
START_TIMESTAMP = time.time() - 5 * DAY


@pytest.fixture
def event_settings(broker, kafka_settings, topic):
    broker.create_topic(topic, partitions=2)
    return kafka_settings | {"label_field": "kind"}


@pytest.fixture
def join_settings(broker, event_settings, topic):
    broker.create_topic(f"{topic}-labels")
    return event_settings | {"id_field": "id", "label_topic": f"{topic}-labels"}


def test_model_is_independent_of_pauses_and_restarts(start_service, broker, event_settings, topic):
    labelled_rows = generate_labelled_rows(range(30))
    service = start_service(**event_settings, id_field="id")
    for start, stop in (0, 1), (1, 50), (50, 200), (200, 480):
        broker.produce_records(
            (topic, x | {"kind": y, "id": f"e{start + i}"}) for i, (x, y) in enumerate(labelled_rows[start:stop])
        )
        assert_serves_model(service, train_reference_model_on_events(labelled_rows[:stop]))
        if stop == 200:
            assert service.get_metrics()["liquid_learned_rows_total"] == 200
            service.stop()
            service = start_service(**event_settings, id_field="id")
    replica = start_service(**event_settings, id_field="id", role="replica")
    second_trainer = start_service(**event_settings, id_field="id", name=f"{topic}-2")
    for node in replica, second_trainer:
        assert_serves_model(node, train_reference_model_on_events(labelled_rows))
    service.post_and_parse("/learn", {"x": PROBE_ROWS[0] | {"id": "z", "kind": "ant"}, "y": "ant"})
    assert set(service.wait_for_status(rows_learned=481)["columns"]) == {"a", "b", "c"}
    assert len(broker.consume_messages(topic)) == 480


def test_backlog_is_merged_by_timestamp_across_partitions_and_topics(start_service, broker, event_settings, topic):
    broker.create_topic(f"{topic}-more")
    labelled_rows = generate_labelled_rows(range(120))
    destinations = [(topic, 1), (f"{topic}-more", 0), (topic, 0)]
    destination_indices = np.random.default_rng(0).choice(3, len(labelled_rows))
    destination_indices[:600] = 0
    destination_indices[-600:] = 2
    records = []
    for index, (x, y) in enumerate(labelled_rows):
        topic_name, partition = destinations[destination_indices[index]]
        value = json.dumps(x | {"kind": y}).encode().ljust(4000)  # padded so that each partition takes several fetches
        records.append((topic_name, value, START_TIMESTAMP + index, None, partition))
    broker.produce_records(records)
    service = start_service(**event_settings | {"topic": f"{topic},{topic}-more"})
    assert_serves_model(service, train_reference_model_on_events(labelled_rows))


def test_batch_messages_are_merged_by_timestamp(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic, partitions=2)
    broker.produce_records(
        (topic, encode_batch(index), START_TIMESTAMP + index, None, 1 if index < 20 else 0) for index in range(40)
    )
    assert_serves_model(start_service(**kafka_settings), train_reference_model(range(40)))


def test_early_late_and_missing_labels_are_joined_or_defaulted(start_service, broker, join_settings, topic):
    settings = join_settings | {"default_label": "false", "label_after": "2d", "predictions_topic": f"{topic}-out"}
    label_topic = f"{topic}-labels"
    service = start_service(**settings)
    broker.produce_records([(label_topic, {"id": 0, "kind": True}, START_TIMESTAMP)])
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"early": 1})
    broker.produce_records((topic, {"id": str(i), "a": i}, START_TIMESTAMP + 1 + i) for i in range(4))
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"joined": 1, "labelled": 1, "waiting": 3})
    service.stop()
    broker.produce_records(
        [
            (label_topic, {"kind": True}, START_TIMESTAMP + DAY, b"1"),
            (label_topic, {"id": 1, "kind": True}, START_TIMESTAMP + DAY + 1),
        ]
    )
    # Empty records advance the watermark.
    broker.produce_records(
        [(label_topic, [], START_TIMESTAMP + DAY + 2)] * 5 + [(label_topic, [], START_TIMESTAMP + 4 * DAY)] * 5
    )
    broker.produce_records(
        [
            (topic, {"id": "future", "a": 8}, None, None, 1),
            (label_topic, {"id": 3, "kind": True}, START_TIMESTAMP + 4 * DAY),
        ]
    )
    restarted = start_service(**settings)
    counts = {"joined": 2, "duplicate": 1, "defaulted": 2, "corrected": 1, "waiting": 1}
    restarted.wait_for_status(late_labels=ZERO_JOIN_COUNTS | counts, rejected=0)
    expected_rows = [({"a": i}, i < 2) for i in range(4)] + [({"a": 3}, True)]
    assert_serves_model(restarted, train_reference_model_on_events(expected_rows))
    messages = broker.wait_for_messages(f"{topic}-out", min_count=5)
    assert [message.key for message in messages] == [b"0", b"1", b"2", b"3", b"future"]
    last_prediction = json.loads(messages[-1].value)
    assert last_prediction["labels"] == [False, True]
    assert (last_prediction["topic"], last_prediction["partition"], last_prediction["offset"]) == (topic, 1, 0)
    assert last_prediction["prediction"] == last_prediction["labels"][np.argmax(last_prediction["probabilities"])]


def test_invalid_event_does_not_reject_the_rest_of_its_record(start_service, broker, event_settings, topic):
    valid = [x | {"kind": y} for x, y in generate_labelled_rows(range(20))]
    invalid = [{"a" * 1001: 1, "kind": "ant"}, {"a": 1, "kind": {"no": 1}}, 7, {"b": {"c": 1}, "b.c": 2, "kind": "ant"}]
    service = start_service(**event_settings)
    broker.produce_records(
        [(topic, valid[:200]), (topic, [*valid[200:260], *invalid, *valid[260:]]), (topic, b"\0\0\0\0\1\2")]
    )
    service.wait_for_status(rows_learned=320, rejected=5)
    broker.produce_records([(topic, valid)])
    service.wait_for_status(rows_learned=640, rejected=5)
    dead_letters = service.wait_for_dead_letters(5)
    assert [(record["topic"], record["offset"]) for record in dead_letters].count((topic, 1)) == 4
    assert sum("set schema_registry_url" in record["reason"] for record in dead_letters) == 1


def test_buffered_rows_are_stored_outside_snapshots_and_replicated_to_a_standby(
    start_service, broker, join_settings, topic
):
    rng = np.random.default_rng(0)
    service = start_service(**join_settings)
    standby = start_service(**join_settings, lease_seconds=LONG_LEASE_SECONDS)
    broker.produce_records((topic, [{"id": 1000 * i + j, "a": rng.random()} for j in range(1000)]) for i in range(60))
    standby.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 60_000})
    service.stop()
    assert max(file.stat().st_size for file in service.state_dir.glob("snapshots/*")) < 600_000
    broker.produce_records((f"{topic}-labels", [{"id": j, "kind": j % 2} for j in range(i, 2000, 2)]) for i in range(2))
    standby.wait_for_status(rows_learned=2000, late_labels=ZERO_JOIN_COUNTS | {"waiting": 58_000, "joined": 2000})


def test_corrupt_join_segments_are_fatal_without_accept_lost_data(start_service):
    service = start_service()
    for batch_index in range(15):
        service.post_and_parse(
            "/predict", {"X": [{"a": "x" * 150}] * 1000, "ids": [f"{batch_index} {i}" for i in range(1000)]}
        )
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 15_000})
    service.stop()
    for file in service.state_dir.glob("waiting/*"):
        corrupt_file(file)
    assert "rows that wait for labels are missing" in wait_for_fatal_error(start_service(state_dir=service.state_dir))
    restarted = start_service(state_dir=service.state_dir, accept_lost_data=True)
    assert 0 < restarted.get_status()["late_labels"]["waiting"] < 15_000


def test_challenger_is_scored_on_its_own_predictions(start_service, broker, kafka_settings, topic, tmp_path):
    X, y = generate_batch(0)
    flipped_labels = [{"ant": "bee", "bee": "ant"}[label] for label in y]
    train_reference_model([(X, y)] * 20).save(tmp_path / "right")
    train_reference_model([(X, flipped_labels)] * 20).save(tmp_path / "wrong")
    champion = start_service(**kafka_settings, start_from=tmp_path / "right")
    challenger = start_service(**kafka_settings, start_from=tmp_path / "wrong", name=f"{topic}-challenger")
    champion.post_and_parse("/predict", {"X": X, "ids": list(range(16))})
    champion.post_and_parse("/label", {"ids": list(range(16)), "y": y})
    assert [service.wait_for_status(rows_learned=336)["accuracy"] for service in (champion, challenger)] == [1, 0]


def test_event_topic_without_label_field_is_reported_and_never_written_to(
    start_service, broker, event_settings, kafka_settings, topic
):
    broker.produce_records([(topic, {"a": 1, "kind": "ant"}, None, None, 1)])
    service = start_service(**kafka_settings)
    service.wait_for_status(rejected=1)
    for path, message in ("/predict", {"x": {"a": 1}, "ids": 1}), ("/learn", {"x": {"a": 1}, "y": 1}):
        response = service.post(path, json=message)
        assert response.status_code == 409
        assert "--label-field" in response.text
    assert broker.consume_messages(topic) == []
    assert "set label_field" in service.wait_for_dead_letters(1)[0]["reason"]
    service.stop()
    start_service(**event_settings, state_dir=service.state_dir).wait_for_status(rows_learned=1)


def test_missing_event_topic_is_not_created_and_is_read_once_it_exists(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings, label_field="kind")
    with broker.open_admin_client() as admin:
        assert topic not in admin.list_topics()
    broker.create_topic(topic)
    broker.produce_records([(topic, {"a": 1, "kind": "ant"})])
    service.wait_for_status(rows_learned=1)


def test_lag_includes_records_behind_an_open_transaction(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings)
    with closing(broker.cluster.create_producer(transactional_id=topic)) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(topic, encode_batch(0)).get(60)
        broker.produce_messages(topic, [encode_batch(1), encode_batch(2)])
        service.wait_for_status(lag=3, rows_learned=0)
        producer.commit_transaction()
    service.wait_for_status(lag=0, rows_learned=48)


def test_messages_to_a_compacted_topic_have_unique_keys(start_service, broker, kafka_settings, topic):
    with broker.open_admin_client() as admin:
        admin.create_topics({topic: {"configs": {"cleanup.policy": "compact"}}}, wait_for_metadata=True)
    service = start_service(**kafka_settings)
    for batch_index in range(2):
        service.post_and_parse("/learn", encode_batch(batch_index))
    assert_serves_model(service, train_reference_model(range(2)))
    assert len({message.key for message in broker.consume_messages(topic)}) == 2


def test_start_from_loads_a_saved_model_and_model_route_exports_it(start_service, log_settings, tmp_path):
    model_path = tmp_path / "notebook.liquid"
    train_reference_model(range(5)).save(model_path)
    settings = log_settings | {"start_from": model_path}
    service = start_service(**settings)
    service.post_and_parse("/learn", encode_json(*generate_batch(5)))
    assert_serves_model(service, train_reference_model(range(6)))
    service.stop()
    restarted = start_service(**settings, state_dir=service.state_dir)
    nodes = [restarted]
    if log_settings:
        nodes.append(start_service(**settings, role="replica"))
    expected = train_reference_model(range(7)).explain_many(PROBE_ROWS).probabilities
    for node in nodes:
        node.wait_for_status(rows_learned=96)
        model = LiquidClassifier.from_bytes(node.get("/model").content)
        model.learn_many(*generate_batch(6))
        assert (model.explain_many(PROBE_ROWS).probabilities == expected).all()
    restarted.stop()
    train_reference_model(range(2)).save(model_path)
    assert "did not start from" in wait_for_fatal_error(start_service(**settings, state_dir=service.state_dir))
