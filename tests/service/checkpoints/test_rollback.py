import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import TopicPartition

from liquid_service.checkpoints.snapshot_directory import select_retained_snapshots
from liquid_service.cli import main
from liquid_service.client import encode_json
from liquid_service.state.trainer_state import SnapshotInfo
from tests.service.drifting_stream import assert_serves_model, encode_batch, generate_batch, train_reference_model
from tests.service.harness import LONG_LEASE_SECONDS, corrupt_file, list_snapshot_files

MISLABELLED_BATCHES = [(generate_batch(batch_index)[0], ["wrong"] * 16) for batch_index in range(5, 8)]


def learn_with_mislabelled_batches(service):
    """Train on valid batches, then `MISLABELLED_BATCHES`, then valid batches again.

    Return the ids of the snapshots immediately before and after the mislabelled batches.
    """
    phases = [
        [encode_batch(batch_index) for batch_index in range(5)],
        [encode_json(X, y) for X, y in MISLABELLED_BATCHES],
        [encode_batch(batch_index) for batch_index in range(8, 10)],
    ]
    snapshot_ids = []
    row_count = 0
    for bodies in phases:
        for body in bodies:
            row_count += service.post_and_parse("/learn", body)["rows"]
        service.wait_for_status(rows_learned=row_count)
        snapshot_ids.append(service.wait_for_snapshot()["id"])
    return snapshot_ids[:2]


@pytest.mark.parametrize(
    ("flags", "expected_batches"),
    [
        ("--skip", [*range(5)]),
        ("--skip --until {}", [*range(5), 8, 9]),
        ("--relearn", [*range(5), *MISLABELLED_BATCHES, 8, 9]),
    ],
    ids=["skip", "until", "relearn"],
)
def test_rollback_skips_or_relearns_and_replicas_follow(start_service, log_settings, flags, expected_batches, capsys):
    service = start_service(**log_settings, keep_snapshots=20)
    replicas = [start_service(**log_settings, role="replica")] if log_settings else []
    good_snapshot_id, bad_snapshot_id = learn_with_mislabelled_batches(service)
    assert main(["snapshots", "--url", service.url]) == 0
    table_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [str(good_snapshot_id), "5", "80", "0:5"] in [[row[0], *row[3:]] for row in table_rows]

    assert main(["rollback", str(good_snapshot_id), "--url", service.url, *flags.format(bad_snapshot_id).split()]) == 0
    service.post_and_parse("/learn", encode_batch(10))
    for node in (service, *replicas):
        assert node.wait_for_status(offsets={"0": 11})["model_version"] > 11
        assert_serves_model(node, train_reference_model([*expected_batches, 10]))


def test_rollback_survives_a_corrupt_snapshot_and_can_be_undone(start_service):
    service = start_service(keep_snapshots=20)
    good_snapshot_id, _ = learn_with_mislabelled_batches(service)
    rollback_snapshot = service.post_and_parse("/rollback", {"snapshot": good_snapshot_id, "mode": "skip"})
    service.stop()
    for file in list_snapshot_files(service):
        if int(file.stem) >= rollback_snapshot["id"]:
            corrupt_file(file)
    restarted = start_service(state_dir=service.state_dir, keep_snapshots=20)
    assert_serves_model(restarted, train_reference_model(range(5)))
    restarted.post_and_parse("/rollback", {"snapshot": rollback_snapshot["id"] - 2, "mode": "relearn"})
    assert_serves_model(restarted, train_reference_model([*range(5), *MISLABELLED_BATCHES, 8, 9]))


def test_rejected_rollback_leaves_the_model_unchanged(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings, keep_snapshots=20)
    standby = start_service(**kafka_settings, lease_seconds=LONG_LEASE_SECONDS)
    good_snapshot_id, bad_snapshot_id = learn_with_mislabelled_batches(service)
    with broker.open_admin_client() as admin:
        admin.delete_records({TopicPartition(topic, 0): 7})
    for target, request, expected_status, expected_message in [
        (service, {"snapshot": 999, "mode": "skip"}, 404, "no snapshot 999"),
        (service, {"snapshot": good_snapshot_id}, 422, "mode"),
        (service, {"snapshot": bad_snapshot_id, "mode": "skip", "until": good_snapshot_id}, 422, "until"),
        (service, {"snapshot": good_snapshot_id, "mode": "relearn"}, 409, "were deleted"),
        (standby, {"snapshot": good_snapshot_id, "mode": "skip"}, 409, "active trainer"),
    ]:
        response = target.post("/rollback", json=request)
        assert response.status_code == expected_status
        assert expected_message in response.text
    service.post_and_parse("/learn", encode_batch(10))
    assert_serves_model(service, train_reference_model([*range(5), *MISLABELLED_BATCHES, 8, 9, 10]))


def simulate_retention(times):
    """Add a snapshot at each of `times`, applying the retention policy after each, and return the retained times."""
    snapshots = []
    for snapshot_id, timestamp in enumerate(times):
        snapshots.append(SnapshotInfo(snapshot_id, timestamp, 0, 0, "log", {}))
        retained_ids = select_retained_snapshots(snapshots, newest_count=5, history_hours=24)
        snapshots = [snapshot for snapshot in snapshots if snapshot.id in retained_ids]
    return [snapshot.time for snapshot in snapshots]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([2, 45, 700, 5000]), min_size=1, max_size=300))
def test_retained_snapshots_are_bounded_and_cover_24_hours(gaps):
    times = list(itertools.accumulate(gaps))
    retained_times = simulate_retention(times)
    assert len(retained_times) <= 5 + 11 + 25
    assert retained_times[-5:] == times[-5:]
    # For each time in the last 23 hours, the last snapshot before the start of its hour is retained.
    for timestamp in times:
        if times[-1] - timestamp < 23 * 3600:
            hour_start = timestamp - timestamp % 3600
            expected_time = max((time for time in times if time <= hour_start), default=times[0])
            assert expected_time in retained_times


def test_last_snapshot_before_an_idle_period_is_retained():
    assert 4 in simulate_retention([0, 2, 4, *range(400_000, 400_600, 2)])


def test_snapshot_before_a_rollback_is_exempt_from_keep_snapshots(start_service):
    service = start_service(keep_snapshots=2, snapshot_seconds=0.01)
    learn_with_mislabelled_batches(service)
    service.post_and_parse("/rollback", {"snapshot": 1, "mode": "skip"})
    for batch_index in range(4):
        service.post_and_parse("/learn", encode_batch(batch_index))
        service.wait_for_status(rows_learned=16 * (batch_index + 1))
        service.wait_for_snapshot()
    ids_by_mark = {snapshot["mark"]: snapshot["id"] for snapshot in service.get("/snapshots").json()["snapshots"]}
    service.post_and_parse("/rollback", {"snapshot": ids_by_mark["before rollback"], "mode": "skip"})
    assert_serves_model(service, train_reference_model([*range(5), *MISLABELLED_BATCHES, 8, 9]))


def test_correct_late_labels_are_learned_after_skipping_wrong_ones(start_service, log_settings):
    service = start_service(**log_settings, keep_snapshots=20)
    ids = [list(range(16)), list(range(16, 32))]
    service.post_and_parse("/predict", {"X": generate_batch(0)[0], "ids": ids[0]})
    service.wait_for_status(offsets={"0": 1})
    good_snapshot_id = service.wait_for_snapshot()["id"]
    service.post_and_parse("/predict", {"X": generate_batch(1)[0], "ids": ids[1]})
    service.post_and_parse("/learn", encode_json(*MISLABELLED_BATCHES[0]))
    service.post_and_parse("/label", {"ids": ids[0] + ids[1], "y": ["wrong"] * 32})
    service.wait_for_status(rows_learned=48)
    service.post_and_parse("/rollback", {"snapshot": good_snapshot_id, "mode": "skip"})
    for batch_index in range(2):
        service.post_and_parse("/label", {"ids": ids[batch_index], "y": generate_batch(batch_index)[1]})
    service.wait_for_status(offsets={"0": 6})
    assert_serves_model(service, train_reference_model(range(2)))
