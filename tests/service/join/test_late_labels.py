import json

from liquid_service.client import encode_json
from liquid_stream import StudentExpert
from tests.service.drifting_stream import assert_serves_model, encode_batch, generate_batch, train_reference_model
from tests.service.harness import ZERO_JOIN_COUNTS

IDS = list(range(16))


def test_labels_join_their_rows_across_a_restart(start_service, log_settings):
    service = start_service(**log_settings)
    X, y = generate_batch(0)
    assert service.post_and_parse("/predict", {"X": X, "ids": IDS})["ids"] == IDS
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 16})
    service.stop()
    restarted = start_service(**log_settings, state_dir=service.state_dir)
    restarted.post_and_parse("/label", {"ids": [*map(str, IDS), 3, "unknown-id"], "y": [*y, y[3], "cow"]})
    restarted.post_and_parse("/label", {"ids": 0, "y": y[0]})
    restarted.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"joined": 16, "duplicate": 2, "early": 1})
    assert restarted.get_metrics()["liquid_late_labels_total{outcome=duplicate}"] == 2
    assert_serves_model(restarted, train_reference_model([0]))


def test_early_label_is_buffered_until_its_row_arrives(start_service, log_settings):
    service = start_service(**log_settings)
    X, y = generate_batch(0)
    service.post_and_parse("/label", {"ids": IDS, "y": y})
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"early": 16})
    service.stop()
    restarted = start_service(**log_settings, state_dir=service.state_dir)
    restarted.post_and_parse("/predict", {"X": X, "ids": IDS})
    restarted.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"joined": 16})
    assert_serves_model(restarted, train_reference_model([0]))


def test_only_invalid_rows_of_a_logged_batch_are_rejected(start_service):
    service = start_service()
    X, y = generate_batch(20)
    for batch_index in range(20):
        service.post_and_parse("/learn", encode_batch(batch_index))
    X[3] = {"a" * 1001: 1}
    service.node.log.append_message(json.dumps({"X": X, "ids": IDS, "served": [None] * 16}).encode()).result()
    service.post_and_parse("/label", {"ids": IDS, "y": y})
    service.node.log.append_message(encode_json(X, y)).result()  # as if a stale model had validated it
    service.wait_for_status(rows_learned=350, rejected=2)
    first_reason, second_reason = (record["reason"] for record in service.wait_for_dead_letters(2))
    assert first_reason.startswith("the id '3'")
    assert second_reason.endswith("(1 of its 16 rows were left out: 3)")


def test_late_label_scores_the_served_prediction(start_service):
    service = start_service()
    for batch_index in range(20):
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(rows_learned=320)
    X, y = generate_batch(20)  # classes that are unseen now, and learned before the labels arrive
    assert not set(service.post_and_parse("/predict", {"X": X, "ids": IDS})["predictions"]) & set(y)
    for batch_index in range(21, 40):
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(rows_learned=624)
    assert set(service.post_and_parse("/predict", {"X": X})["predictions"]) & set(y)

    def sum_metric(name):
        return sum(value for sample_name, value in service.get_metrics().items() if sample_name.startswith(name))

    scored_count = sum_metric("liquid_scored_rows_total")
    correct_count = sum_metric("liquid_correct_rows_total")
    loss = service.get_metrics()["liquid_log_loss"]
    service.post_and_parse("/label", {"ids": IDS, "y": y})
    service.wait_for_status(rows_learned=640)
    assert sum_metric("liquid_scored_rows_total") > scored_count
    assert sum_metric("liquid_correct_rows_total") == correct_count
    assert service.get_metrics()["liquid_log_loss"] > loss + 0.3


def test_rows_served_by_a_replica_join_labels_from_any_partition(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic, partitions=3)
    trainer = start_service(**kafka_settings)
    replica = start_service(**kafka_settings, role="replica")
    trainer.stop()
    # A backlog on partition 0, several fetches long, lets the other partitions run ahead of the served rows.
    broker.produce_messages(topic, [b'{"X": [], "y": []}'.ljust(900_000)] * 15)
    X, y = generate_batch(0)
    replica.post_and_parse("/predict", {"X": X, "ids": IDS})
    broker.produce_messages(topic, [json.dumps({"ids": IDS, "y": y}).encode()], partition=2)
    start_service(**kafka_settings).wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"joined": 16})
    assert_serves_model(replica, train_reference_model([0]))


def test_rows_evicted_without_a_label_are_counted_and_logged(start_service, caplog):
    service = start_service(max_waiting_rows=10)
    service.post_and_parse("/predict", {"X": generate_batch(0)[0], "ids": IDS})
    service.post_and_parse("/label", {"ids": [0], "y": ["ant"]})
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 10, "evicted": 6, "early": 1}, rows_learned=0)
    assert service.get_metrics()["liquid_late_labels_total{outcome=evicted}"] == 6
    service.wait_until(lambda: "6 rows were dropped with no label" in caplog.text, "the warning")


def test_rejected_label_leaves_its_row_waiting(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings, max_classes=2)
    X, y = generate_batch(0)
    service.post_and_parse("/predict", {"X": X, "ids": IDS})
    assert service.post("/label", json={"ids": IDS, "y": IDS}).status_code == 413
    broker.produce_messages(topic, [json.dumps({"ids": IDS, "y": labels}).encode() for labels in (IDS, y)])
    service.wait_for_status(rejected=1, late_labels=ZERO_JOIN_COUNTS | {"joined": 16})
    assert_serves_model(service, train_reference_model([0]))


def test_observe_updates_the_experts_without_training(start_service):
    service = start_service(mechanism="student_expert", mechanism_options={"window": 5})
    model = train_reference_model(range(40), mechanism=StudentExpert(window=5))
    for batch_index in range(40):
        service.post_and_parse("/learn", encode_batch(batch_index))
    expert_sets = set()
    for step, batch_index in enumerate([0, 20, 1, 21], 41):
        service.post_and_parse("/learn", encode_json(*generate_batch(batch_index), observe=True))
        model.observe_many(*generate_batch(batch_index))
        status = service.wait_for_status(model_version=step, rows_learned=640, experts=list(model.experts))
        expert_sets.add(tuple(status["experts"]))
        assert_serves_model(service, model)
    assert len(expert_sets) > 1


def test_retry_with_the_same_idempotency_key_is_learned_once_across_a_restart(start_service, log_settings):
    service = start_service(**log_settings)
    headers = {"Idempotency-Key": "batch-0"}
    for _ in range(2):
        service.post_and_parse("/learn", encode_batch(0), headers=headers)
    service.wait_for_status(retries=1)
    service.stop()
    restarted = start_service(**log_settings, state_dir=service.state_dir)
    restarted.post_and_parse("/learn", encode_batch(0), headers=headers)
    # The same key with a different body is not a retry.
    restarted.post_and_parse("/learn", encode_batch(1), headers=headers)
    restarted.post_and_parse("/learn", encode_batch(0))
    restarted.wait_for_status(retries=2, rejected=1, rows_learned=32)
    assert_serves_model(restarted, train_reference_model([0, 0]))
    (dead_letter,) = restarted.wait_for_dead_letters(1)
    assert (dead_letter["partition"], dead_letter["offset"], dead_letter["code"]) == (0, 3, "key_reused")
    assert "idempotency key" in dead_letter["reason"]
