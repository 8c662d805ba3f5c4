"""A large model on a broker that limits each client's throughput."""

from contextlib import closing
from pathlib import Path

import numpy as np

from liquid_service.log.kafka.follower import SnapshotFollower
from liquid_service.log.kafka.topics import ModelTopics
from liquid_stream import LiquidClassifier
from tests.processes import REPOSITORY_ROOT, run_command, wait_until
from tests.service.harness import KafkaBroker, run_server
from tests.streams import train_in_batches


def test_snapshots_commit_under_a_quota_without_losing_the_lease(start_service, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(512, 2000))
    model = train_in_batches(LiquidClassifier(hidden=(512,), seed=0), [{"v": row} for row in X], X[:, 0] > 0, 128)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size > 12e6
    with run_server(KafkaBroker(tmp_path / "kafka")) as broker:
        class_path = run_command(REPOSITORY_ROOT / "scripts" / "kafka", "fetch").strip()
        source_file = Path(__file__).with_name("SetQuota.java")
        run_command("java", "-XX:TieredStopAtLevel=1", "-cp", class_path, source_file, broker.address, "1000000")
        settings = {"kafka": broker.address, "start_from": tmp_path / "model"}
        trainer = start_service(**settings)
        standby = start_service(**settings)
        assert standby.wait_for_status(rows_learned=512)["role"] == "standby"
        assert trainer.wait_for_snapshot()["id"] == 1
        assert trainer.get_metrics()["liquid_snapshots_total{outcome=failed}"] == 0
        standby.stop()
        trainer.stop()


def test_uncommitted_upload_counts_as_trainer_activity(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings)
    service.stop()
    broker.wait_for_resignation(service)
    topics = ModelTopics.from_settings(service.node.settings)
    with (
        closing(SnapshotFollower(broker.cluster, topics, None)) as follower,
        closing(broker.cluster.create_producer(transactional_id=topic)) as producer,
    ):
        follower.read_to_end()
        assert not any(follower.has_new_writes() for _ in range(5))
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(topics.snapshots, b"chunk", partition=0).get(30)
        wait_until(follower.has_new_writes, "the uncommitted chunk")
        assert not follower.has_new_writes()
        producer.abort_transaction()


def test_snapshot_bytes_per_second_limits_the_snapshot_rate(start_service, kafka_settings):
    service = start_service(**kafka_settings, snapshot_seconds=0.01, snapshot_bytes_per_second=1)
    service.wait_for_snapshot()
    for row_count in range(1, 6):
        service.post_and_parse("/learn", {"x": {"a": row_count}, "y": row_count % 2})
        service.wait_for_status(rows_learned=row_count)
    assert service.get_metrics()["liquid_snapshots_total{outcome=saved}"] == 1
