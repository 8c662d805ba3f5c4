"""Recovery of a single trainer from crashes, corrupt files and lost data."""

import random
import resource
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from kafka import TopicPartition

from liquid_service.client import HttpSender
from liquid_service.errors import FatalError
from liquid_service.log.kafka.client_factory import describe_topic
from liquid_stream import LiquidClassifier
from tests.processes import find_free_port, wait_until
from tests.service.drifting_stream import assert_serves_model, encode_batch, train_reference_model
from tests.service.harness import SHORT_LEASE_SECONDS, corrupt_file, list_snapshot_files, wait_for_fatal_error


def learn_and_snapshot(service, batch_indices):
    """Send the batches, which must follow those already learned, and wait for a snapshot that includes them."""
    for batch_index in batch_indices:
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(lag=0, rows_learned=16 * (batch_indices[-1] + 1))
    return service.wait_for_snapshot()


def test_killed_and_restarted_trainer_matches_an_uninterrupted_one(start_service_process, log_settings):
    service = start_service_process(**log_settings, port=find_free_port(), snapshot_seconds=0.05)
    rng = random.Random(0)
    sent_indices = []
    stop_event = threading.Event()

    def send_batches():
        with HttpSender(service.url) as sender:
            while not stop_event.wait(0.03):
                sender.send(encode_batch(len(sent_indices)))
                sent_indices.append(len(sent_indices))

    producer = threading.Thread(target=send_batches)
    producer.start()
    try:
        for _ in range(3):
            target_count = len(sent_indices) + 10
            service.wait_until(lambda count=target_count: len(sent_indices) > count, "more batches")
            time.sleep(rng.uniform(0, 0.3))
            service.kill()
            service.start()
    finally:
        stop_event.set()
        producer.join()
    assert_serves_model(service, train_reference_model(sent_indices))


def test_full_disk_returns_503_and_loses_no_accepted_row(start_service_process):
    service = start_service_process()
    learn_and_snapshot(service, range(3))
    service.post_and_parse("/learn", encode_batch(3))
    # With a file size limit of 4 KiB, writes to the log and to snapshots fail as they do on a full disk.
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    response = service.post("/learn", content=encode_batch(4))
    assert response.status_code == 503
    assert "cannot write to the log" in response.text
    service.wait_for_status(log_up=False)
    assert_serves_model(service, train_reference_model(range(4)))
    assert service.get("/healthz").status_code == 200

    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    learn_and_snapshot(service, range(4, 8))
    service.kill()
    assert_serves_model(service.start(), train_reference_model(range(8)))


def test_failed_snapshot_write_is_retried(start_service, log_settings):
    service = start_service(**log_settings)
    learn_and_snapshot(service, range(2))
    snapshot_directory = service.state_dir / "snapshots"
    moved_directory = snapshot_directory.rename(service.state_dir / "moved")
    service.post_and_parse("/learn", encode_batch(2))
    wait_until(lambda: service.get_metrics()["liquid_snapshots_total{outcome=failed}"], "a failed save")
    moved_directory.rename(snapshot_directory)
    service.wait_for_status(rows_learned=48)
    assert service.wait_for_snapshot()["rows_learned"] == 48
    service.stop()
    assert_serves_model(start_service(**log_settings, state_dir=service.state_dir), train_reference_model(range(3)))


@pytest.mark.parametrize(
    "damage_file",
    [corrupt_file, lambda file: file.write_bytes(file.read_bytes()[:100]), lambda file: file.write_bytes(b"")],
)
def test_corrupt_snapshot_file_falls_back_to_the_previous_one(start_service, damage_file):
    service = start_service()
    learn_and_snapshot(service, range(10))
    learn_and_snapshot(service, range(10, 30))
    service.stop()
    damage_file(list_snapshot_files(service)[-1])
    restarted = start_service(state_dir=service.state_dir)
    assert_serves_model(restarted, train_reference_model(range(30)))
    assert restarted.get_metrics()["liquid_snapshots_total{outcome=damaged}"] == 1


def test_corrupt_snapshot_on_kafka_falls_back_to_the_previous_one(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings)
    learn_and_snapshot(service, range(10))
    service.stop()
    broker.wait_for_resignation(service)  # a standby would read the damaged snapshot once more
    truncated_snapshot = list_snapshot_files(service)[-1].read_bytes()[:5000]
    broker.produce_messages(f"{topic}-snapshots", [truncated_snapshot], headers=[("chunk-v1", b"1/1")])
    broker.produce_messages(topic, [encode_batch(10)])
    restarted = start_service(**kafka_settings)
    assert_serves_model(restarted, train_reference_model(range(11)))
    assert restarted.get_metrics()["liquid_snapshots_total{outcome=damaged}"] == 1


def test_all_snapshots_corrupt_is_fatal_without_accept_lost_data(start_service):
    service = start_service()
    learn_and_snapshot(service, range(3))
    service.stop()
    for file in list_snapshot_files(service):
        corrupt_file(file)
    assert "no snapshot can be read" in wait_for_fatal_error(start_service(state_dir=service.state_dir))
    restarted = start_service(state_dir=service.state_dir, accept_lost_data=True)
    assert_serves_model(restarted, train_reference_model(range(3)))


def test_full_dead_letter_buffer_is_flushed_before_the_next_snapshot(start_service, log_settings):
    service = start_service(**log_settings, snapshot_seconds=3600)
    for message in [b"?" * 600_000] * 44 + [encode_batch(0)]:
        service.node.log.append_message(message).result()
    service.wait_for_status(rejected=44, rows_learned=16)

    def get_offsets():
        return [record["offset"] for record in service.get("/dead-letters").json()["dead_letters"]]

    # Up to 8 MiB, or 13 of these messages, may remain in the buffer.
    service.wait_until(lambda: len(get_offsets()) >= 30, "30 dead letters")
    assert get_offsets()[:30] == list(range(30))


def test_foreign_files_in_the_snapshot_directory_are_never_deleted(start_service, tmp_path):
    files = [tmp_path / "state" / "snapshots" / name for name in ("000000000001.liquid", "model.liquid", ".mine")]
    files[0].parent.mkdir(parents=True)
    for file in files:
        train_reference_model(range(2)).save(file)
    assert "--start-from" in wait_for_fatal_error(start_service(state_dir=tmp_path / "state"))
    service = start_service(state_dir=tmp_path / "state", accept_lost_data=True, keep_snapshots=2, history_hours=0)
    for batch_index in range(4):
        learn_and_snapshot(service, [batch_index])
    assert [LiquidClassifier.load(file).rows_learned for file in files] == [32] * 3


def test_service_snapshot_loads_in_the_library(start_service):
    service = start_service()
    learn_and_snapshot(service, range(3))
    assert_serves_model(service, LiquidClassifier.load(list_snapshot_files(service)[-1]))


@pytest.mark.parametrize("retention_settings", [{"history_hours": 0}, {"max_log_bytes": 1}])
def test_embedded_log_is_trimmed_to_the_oldest_retained_snapshot(start_service, retention_settings):
    service = start_service(keep_snapshots=2, **retention_settings)
    for batch_index in range(5):
        learn_and_snapshot(service, [batch_index])
    service.stop()
    with closing(sqlite3.connect(service.state_dir / "log.sqlite")) as connection:
        assert connection.execute("SELECT offset FROM messages").fetchall() == [(4,)]
    _, newest_file = list_snapshot_files(service)
    newest_file.unlink()
    restarted = start_service(state_dir=service.state_dir)
    assert_serves_model(restarted, train_reference_model(range(5)))
    restarted.stop()
    for file in list_snapshot_files(service):
        file.unlink()
    assert "the snapshots are missing" in wait_for_fatal_error(start_service(state_dir=service.state_dir))


def test_corrupt_or_recreated_embedded_log_is_fatal(start_service):
    service = start_service()
    learn_and_snapshot(service, range(2))
    service.stop()
    (service.state_dir / "log.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(FatalError, match="is damaged"):
        start_service(state_dir=service.state_dir)
    (service.state_dir / "log.sqlite").unlink()
    assert "re-created" in wait_for_fatal_error(start_service(state_dir=service.state_dir))


def test_offsets_deleted_by_retention_are_fatal_without_accept_lost_data(
    start_service, start_service_process, broker, kafka_settings, topic
):
    service = start_service(**kafka_settings)
    learn_and_snapshot(service, range(2))
    service.stop()
    broker.produce_messages(topic, map(encode_batch, range(2, 6)))
    with broker.open_admin_client() as admin:
        admin.delete_records({TopicPartition(topic, 0): 4})
    message = start_service_process(start=False, **kafka_settings).get_startup_error()
    assert f"offsets 2 to 3 of partition 0 of {topic} were deleted" in message
    assert "--accept-lost-data" in message
    restarted = start_service(**kafka_settings, accept_lost_data=True, lease_seconds=SHORT_LEASE_SECONDS)
    assert_serves_model(restarted, train_reference_model([0, 1, 4, 5]))


def test_first_start_reads_from_the_earliest_retained_offset(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic)
    broker.produce_messages(topic, map(encode_batch, range(4)))
    with broker.open_admin_client() as admin:
        admin.delete_records({TopicPartition(topic, 0): 2})
    assert_serves_model(start_service(**kafka_settings), train_reference_model([2, 3]))


def test_topic_recreated_while_training_is_fatal(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings)
    learn_and_snapshot(service, range(2))
    with broker.open_admin_client() as admin:
        old_description = describe_topic(admin, topic)
        admin.delete_topics([topic])
        wait_until(lambda: describe_topic(admin, topic) != old_description, "the deletion of the topic")
    broker.create_topic(topic)
    # The new end offset exceeds the trainer's position, so fetching raises no out-of-range error.
    broker.produce_messages(topic, map(encode_batch, range(2, 7)))
    assert "re-created" in wait_for_fatal_error(service)
    restarted = start_service(**kafka_settings, accept_lost_data=True, lease_seconds=SHORT_LEASE_SECONDS)
    assert_serves_model(restarted, train_reference_model(range(7)))


@pytest.mark.parametrize(
    "overrides",
    [
        {"n_voters": 4},
        {"hidden": "32"},
        {"seed": 1},
        {"mechanism": "territories", "mechanism_options": {}},
        {"mechanism_options": {"k": 3}},
    ],
)
def test_settings_that_conflict_with_the_snapshot_are_fatal(start_service, overrides):
    kbat_settings = {"mechanism": "kbat", "mechanism_options": {"k": 2}}
    service = start_service(**kbat_settings)
    service.wait_for_snapshot()
    service.stop()
    restarted = start_service(state_dir=service.state_dir, **kbat_settings | overrides)
    setting_name = next(iter(overrides))
    assert f"the setting {setting_name} is" in wait_for_fatal_error(restarted)


def test_omitted_settings_are_read_from_the_snapshot_and_limits_can_change(start_service):
    service = start_service(n_voters=3, max_classes=2)
    learn_and_snapshot(service, range(20))
    assert service.post("/learn", content=encode_batch(20)).status_code == 413
    service.stop()
    restarted = start_service(state_dir=service.state_dir)
    restarted.post_and_parse("/learn", encode_batch(20))
    assert_serves_model(restarted, train_reference_model(range(21), n_voters=3))


def test_fast_preset_survives_a_restart_and_cannot_change(start_service):
    service = start_service(preset="fast")
    learn_and_snapshot(service, range(20))
    service.stop()
    restarted = start_service(state_dir=service.state_dir)
    restarted.post_and_parse("/learn", encode_batch(20))
    assert_serves_model(restarted, train_reference_model(range(21), preset="fast"))
    restarted.stop()
    assert "the setting preset is" in wait_for_fatal_error(start_service(state_dir=service.state_dir, preset="default"))


def test_switching_from_the_embedded_log_to_kafka_requires_accept_lost_data(start_service, kafka_settings):
    service = start_service()
    learn_and_snapshot(service, range(2))
    service.stop()
    with pytest.raises(FatalError, match="belongs to the embedded log"):
        start_service(**kafka_settings, state_dir=service.state_dir)
    moved = start_service(**kafka_settings, state_dir=service.state_dir, accept_lost_data=True)
    moved.post_and_parse("/learn", encode_batch(2))
    assert_serves_model(moved, train_reference_model(range(3)))


def test_two_processes_cannot_share_a_state_directory(start_service, start_service_process):
    service = start_service()
    second_process = start_service_process(start=False, state_dir=service.state_dir)
    assert "another process is using" in second_process.get_startup_error()


def test_trainer_failure_fails_the_health_check(start_service):
    service = start_service()
    with closing(sqlite3.connect(service.state_dir / "log.sqlite")) as connection:
        connection.execute("ALTER TABLE messages RENAME TO elsewhere")
    wait_until(lambda: service.get("/healthz").status_code == 503, "the health check to fail")
    assert service.get("/readyz").status_code == 503
    assert service.post("/learn", content=encode_batch(0)).status_code == 503
