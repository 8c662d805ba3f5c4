"""Several nodes of one model that share only the broker."""

import threading
from contextlib import ExitStack, closing

import numpy as np
import pandas as pd
import pytest
from kafka import TopicPartition

from liquid_service.client import encode_arrow
from liquid_service.errors import LeaseLostError
from liquid_service.log.blob_store import BlobStore
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.log.kafka.topics import RETAINED_SNAPSHOT_COUNT, parse_chunk_header
from liquid_service.settings import Settings
from tests.processes import wait_until
from tests.service.drifting_stream import PROBE_ROWS, assert_serves_model, encode_batch, train_reference_model
from tests.service.harness import LONG_LEASE_SECONDS, SHORT_LEASE_SECONDS, KafkaBroker, run_server


def test_standby_takes_over_and_the_resumed_trainer_is_fenced(
    start_service_process, start_service, broker, kafka_settings, topic
):
    first_node = start_service_process(**kafka_settings, snapshot_seconds=3600, lease_seconds=LONG_LEASE_SECONDS)
    broker.produce_messages(topic, [*map(encode_batch, range(10)), b"bad"])
    first_node.wait_for_status(role="trainer", rows_learned=160, rejected=1)  # not in a snapshot yet
    second_node = start_service(**kafka_settings, lease_seconds=LONG_LEASE_SECONDS)
    assert second_node.get_status()["role"] == "standby"

    first_node.pause()
    second_node.node.settings.lease_seconds = SHORT_LEASE_SECONDS
    broker.produce_messages(topic, map(encode_batch, range(10, 30)))
    second_node.wait_for_status(role="trainer", rows_learned=480)
    first_node.resume()
    # The logged cause varies: a request that was in flight during the pause may time out before it is fenced.
    first_node.wait_until(lambda: "Standing by" in first_node.log, "the loss of the lease to be logged")
    first_node.wait_for_status(role="standby", log_up=True)
    first_node.post_and_parse("/learn", encode_batch(30))  # a standby also accepts writes
    for node in (second_node, first_node):
        assert_serves_model(node, train_reference_model(range(31)))
    assert len(broker.consume_messages(f"{topic}-dead-letters")) == 1

    second_node.stop()
    first_node.wait_for_status(role="trainer")
    first_node.post_and_parse("/learn", encode_batch(31))
    assert_serves_model(first_node, train_reference_model(range(32)))


def test_renewal_of_a_fenced_lease_reports_the_takeover(kafka_settings, tmp_path):
    with ExitStack() as stack:

        def acquire_lease():
            """With the same state directory, a node does not wait for the previous lease to expire."""
            log = stack.enter_context(closing(KafkaLog(Settings(**kafka_settings, state_dir=tmp_path), bool)))
            lease = log.follow_leader(bool, threading.Event(), BlobStore(tmp_path / "waiting"))
            stack.callback(lease.release_lease, resign=False)
            return lease

        fenced_lease = acquire_lease()
        current_lease = acquire_lease()
        with pytest.raises(LeaseLostError, match="another trainer took over"):
            fenced_lease.commit_snapshot(None, set(), ())
        assert current_lease.commit_snapshot(None, set(), ())


def test_concurrently_started_trainers_elect_one_leader(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic)
    broker.produce_messages(topic, map(encode_batch, range(10)))
    nodes = [start_service(ready=False, **kafka_settings) for _ in range(3)]
    for node in nodes:
        assert_serves_model(node, train_reference_model(range(10)))
    wait_until(
        lambda: sorted(node.get_status()["role"] for node in nodes) == ["standby", "standby", "trainer"], "a leader"
    )


def test_replica_swaps_models_without_failing_a_request(start_service, kafka_settings):
    # The replica starts before the trainer has created its topics.
    replica = start_service(ready=False, **kafka_settings, role="replica")
    assert replica.get("/readyz").status_code == 503
    trainer = start_service(**kafka_settings)
    replica.wait_for_status(ready=True)
    responses = []
    stop_event = threading.Event()

    def send_requests():
        while not stop_event.wait(0.002):
            responses.append(replica.post("/predict", json={"X": PROBE_ROWS}))

    def wait_for_response(model_version):
        wait_until(
            lambda: responses and responses[-1].json().get("model_version") == model_version,
            f"a response from model version {model_version}",
        )

    client_thread = threading.Thread(target=send_requests)
    client_thread.start()
    try:
        for batch_index in range(4):
            trainer.post_and_parse("/learn", encode_batch(batch_index))
            assert_serves_model(replica, train_reference_model(range(batch_index + 1)))
            wait_for_response(batch_index + 1)
    finally:
        stop_event.set()
        client_thread.join()
    assert {response.status_code for response in responses} == {200}
    versions = [response.json()["model_version"] for response in responses]
    assert versions == sorted(versions)
    assert set(versions) >= {1, 2, 3, 4}
    assert not replica.state_dir.exists()


def test_large_snapshots_are_chunked_and_old_ones_are_deleted(start_service, broker, kafka_settings, topic):
    trainer = start_service(**kafka_settings, snapshot_bytes_per_second=10**9)
    replica = start_service(**kafka_settings, role="replica")
    X = pd.DataFrame(np.random.default_rng(0).random((32, 2000), np.float32)).add_prefix("p")
    for batch_index in range(5):
        trainer.post_and_parse("/learn", encode_arrow(X, [0, 1] * 16))
        replica.wait_for_status(rows_learned=32 * (batch_index + 1))
    trainer.wait_for_status(rows_learned=160)
    assert replica.post_and_parse("/predict", encode_arrow(X)) == trainer.post_and_parse("/predict", encode_arrow(X))
    trainer.stop()
    chunks = broker.consume_messages(f"{topic}-snapshots")
    assert sum(parse_chunk_header(chunk)[0] for chunk in chunks) == RETAINED_SNAPSHOT_COUNT
    assert sum(len(chunk.value) for chunk in chunks) > RETAINED_SNAPSHOT_COUNT * 2**20
    assert max(len(chunk.value) for chunk in chunks) < 1_000_000


@pytest.fixture
def empty_broker(tmp_path):
    """A new broker. After a crash, the shared one would have to recover the partitions of all earlier tests."""
    with run_server(KafkaBroker(tmp_path / "kafka")) as broker:
        yield broker


def test_trainer_and_replica_survive_a_broker_restart(empty_broker, start_service):
    trainer = start_service(kafka=empty_broker.address)
    replica = start_service(kafka=empty_broker.address, role="replica")
    for batch_index in range(10):
        replica.post_and_parse("/learn", encode_batch(batch_index))
    assert_serves_model(replica, train_reference_model(range(10)))
    trainer.post_and_parse("/learn", encode_batch(10))

    empty_broker.kill()
    replica.wait_for_status(log_up=False)
    outage_staleness = replica.get_status()["staleness"]
    assert outage_staleness > 5
    assert replica.get_metrics()["liquid_staleness_seconds"] > 5
    assert replica.post("/learn", content=encode_batch(11)).status_code == 503
    for node in (trainer, replica):
        assert node.get("/readyz").status_code == 200
        assert node.post_and_parse("/predict", {"X": PROBE_ROWS[:2]})["predictions"] == ["ant", "bee"]

    empty_broker.start()
    wait_until(
        lambda: replica.post("/learn", content=encode_batch(11), headers={"Idempotency-Key": "a"}).is_success, "a write"
    )
    for node in (trainer, replica):
        assert_serves_model(node, train_reference_model(range(12)))
    wait_until(lambda: replica.get_status()["staleness"] < outage_staleness, "a fresh model")


def test_group_offsets_are_committed_and_a_rebalance_does_not_affect_training(
    start_service, broker, kafka_settings, topic
):
    service = start_service(**kafka_settings)

    def get_committed_offset():
        with closing(broker.cluster.create_consumer(group_id=topic)) as consumer:
            return consumer.committed(TopicPartition(topic, 0))

    broker.produce_messages(topic, map(encode_batch, range(5)))
    wait_until(lambda: get_committed_offset() == 5, "the group's offset")
    with closing(broker.cluster.create_consumer(group_id=topic, auto_offset_reset="earliest")) as other_consumer:
        other_consumer.subscribe([topic])
        wait_until(lambda: other_consumer.poll(500) or other_consumer.assignment(), "the rebalance")
        other_consumer.seek(TopicPartition(topic, 0), 0)
        other_consumer.commit()
        broker.produce_messages(topic, map(encode_batch, range(5, 10)))
        service.wait_for_status(rows_learned=160)
        service.wait_for_snapshot()
    service.stop()
    assert_serves_model(start_service(**kafka_settings), train_reference_model(range(10)))
    wait_until(lambda: get_committed_offset() == 10, "the group's offset")
