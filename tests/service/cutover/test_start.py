"""`start_at`, `start_from` and the backlog, against a real broker."""

from datetime import UTC, datetime

import pytest
from kafka import TopicPartition

from liquid_service.cli import main
from liquid_service.settings import Settings
from liquid_service.state.model_export import read_exported_state
from liquid_stream import LiquidClassifier, WindowAggregates
from tests.service.cutover.event_topics import START_TIMESTAMP, EventTopics, train_on_events, wait_for_join
from tests.service.drifting_stream import PROBE_ROWS, assert_serves_model, encode_batch, train_reference_model
from tests.service.harness import list_snapshot_files, wait_for_fatal_error


def format_time(seconds):
    return datetime.fromtimestamp(START_TIMESTAMP + seconds, UTC).isoformat()


def predict_probes(service):
    return service.post_and_parse(
        "/predict", {"X": [row | {"card": 1, "time": START_TIMESTAMP + 500} for row in PROBE_ROWS]}
    )["probabilities"]


def test_start_at_is_parsed_to_a_position_for_each_target():
    flags = ["2026-01-31T13:00+01:00, labels=2026-01-31", "events:0=7,events=latest"]
    settings = Settings(kafka="127.0.0.1:1", topic="events,labels", start_at=flags)
    times = {"": "2026-01-31T12:00:00+00:00", "labels": "2026-01-31T00:00:00+00:00"}
    assert settings.start_at == times | {"events:0": "7", "events": "latest"}
    assert Settings(kafka="127.0.0.1:1", topic="events,labels", start_at=settings.start_at) == settings


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"start_at": "yesterday"}, "start_at: expected earliest, latest, a time"),
        ({"start_at": "20260131"}, "start_at: expected earliest"),
        ({"start_at": "1960-01-01"}, "start_at: expected earliest"),
        ({"start_at": "liquid=5"}, "TOPIC:PARTITION=OFFSET"),
        ({"start_at": "liquid:0=-1"}, "write an offset as"),
        ({"start_at": "latest,earliest"}, "more than one position for all topics"),
        ({"start_at": "other=latest"}, "start_at names other"),
        ({"start_at": "latest", "kafka": None}, "start_at needs --kafka"),
        ({"publish_backlog": True, "label_field": "y"}, "publish_backlog needs predictions_topic"),
        ({"champion": "other"}, "champion needs label_field"),
        ({"champion": "liquid", "label_field": "y"}, "choose another --name"),
    ],
)
def test_invalid_cutover_setting_is_refused_with_its_cause(flags, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Settings.from_sources(**{"kafka": "127.0.0.1:1"} | flags)


def test_start_at_a_time_ignores_earlier_records_also_after_a_failover(start_service, broker, topics):
    topics.send_rows(range(200))
    settings = topics.settings | {"start_at": format_time(120)}
    service = start_service(**settings)
    assert_serves_model(service, train_on_events(range(120, 200)))
    service.stop()
    topics.send_rows([5, *range(200, 220)])
    successor = start_service(**settings)
    wait_for_join(successor, joined=100)
    assert_serves_model(successor, train_on_events(range(120, 220)))
    successor.stop()
    assert "omit --start-at" in wait_for_fatal_error(start_service(**settings | {"start_at": "latest"}))


def test_start_at_takes_offsets_and_a_position_for_each_topic(start_service, topics):
    topics.send_rows(range(60))
    service = start_service(**topics.settings, start_at=f"{topics.events}:0=40,{topics.labels}=earliest")
    wait_for_join(service, joined=20, early=40)
    assert_serves_model(service, train_on_events(range(40, 60)))


def test_start_at_latest_is_resolved_only_at_the_first_start(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic)
    broker.produce_messages(topic, map(encode_batch, range(3)))
    start_service(**kafka_settings, start_at="latest").stop()
    broker.produce_messages(topic, map(encode_batch, range(3, 5)))
    assert_serves_model(start_service(**kafka_settings, start_at="latest"), train_reference_model(range(3, 5)))


def test_position_that_does_not_exist_stops_the_service_and_saves_nothing(start_service, broker, topic):
    broker.create_topic(topic, partitions=2)
    broker.produce_records((topic, {"a": index, "kind": index % 2}, START_TIMESTAMP + index) for index in range(10))
    with broker.open_admin_client() as admin:
        admin.delete_records({TopicPartition(topic, 0): 4})
    settings = {"kafka": broker.address, "topic": topic, "label_field": "kind", "lease_seconds": 1}
    expected_messages = {
        f"{topic}:0=5": f"none for {topic}:1",
        f"{topic}:2=0,latest": f"{topic}:2, which does not exist",
        f"{topic}:0=3,latest": "outside 4 to 10",
        format_time(2 * 86_400): "in the future",
        format_time(2): "offsets before 4 were deleted",
    }
    for index, (start_at, expected_message) in enumerate(expected_messages.items()):
        service = start_service(**settings, start_at=start_at, name=f"{topic}-{index}")
        assert expected_message in wait_for_fatal_error(service)
        assert not list_snapshot_files(service)


def test_backlog_is_learned_but_not_published_and_a_replay_publishes_nothing_again(start_service, topics):
    topics.send_rows(range(30))
    service = start_service(**topics.publishing_settings, keep_snapshots=100)
    service.wait_for_status(rows_learned=30)
    service.stop()
    topics.send_rows(range(30, 40))  # not a backlog: the service has started before
    successor = start_service(**topics.publishing_settings, state_dir=service.state_dir, keep_snapshots=100)
    successor.wait_for_status(rows_learned=40)
    successor.post_and_parse("/rollback", {"snapshot": 1, "mode": "relearn"})
    topics.send_rows([40])
    assert topics.wait_for_predicted_ids(40) == list(range(30, 41))
    assert_serves_model(successor, train_on_events(range(41)))


def test_backlog_of_an_added_topic_is_not_published(start_service, broker, topics, topic):
    start_service(**topics.publishing_settings).stop()
    added = EventTopics(broker, f"{topic}-added")
    added.send_rows(range(5))
    service = start_service(**topics.publishing_settings | {"topic": f"{topic},{added.events}"})
    added.send_rows([5])
    wait_for_join(service, waiting=6)
    assert topics.wait_for_predicted_ids(5) == [5]


def test_exported_model_resumes_with_its_waiting_rows_and_aggregates(start_service, topics, topic, tmp_path):
    topics.has_time_field = True
    topics.send_rows(range(400), range(300))
    # With this capacity, most waiting rows are in blobs.
    settings = topics.settings | {"max_waiting_bytes": 200_000}
    source = start_service(**settings, entities="card", time_field="time", keep_snapshots=100)
    wait_for_join(source, joined=300, waiting=100)
    snapshot_id = source.wait_for_snapshot()["id"]
    assert list(source.state_dir.glob("waiting/*"))
    replica = start_service(**settings, role="replica")
    wait_for_join(replica, joined=300, waiting=100)
    assert read_exported_state(source.get("/model?model_only=true").content) is None
    paths = [tmp_path / "trainer.liquid", tmp_path / "replica.liquid"]
    for service, path in zip((source, replica), paths, strict=True):
        assert main(["export", str(path), "--url", service.url]) == 0
        assert LiquidClassifier.load(path).rows_learned == 300
        assert WindowAggregates.load(path).entity_count == 7
    replica.stop()
    source.stop()
    paths.append(source.state_dir / "snapshots" / f"{snapshot_id:012d}.liquid")

    topics.send_rows(range(400, 450), range(300, 450))
    uninterrupted = start_service(**settings)
    uninterrupted.wait_for_status(rows_learned=450)
    for index, path in enumerate(paths):
        successor = start_service(**settings, start_from=path, name=f"{topic}-{index}")
        wait_for_join(successor, joined=450)
        successor.wait_for_status(rows_learned=450)
        assert predict_probes(successor) == predict_probes(uninterrupted)
        successor.stop()


def test_exported_offsets_are_refused_where_they_do_not_apply(start_service, broker, topics, topic, tmp_path):
    topics.send_rows(range(20))
    source = start_service(**topics.settings)
    source.wait_for_status(rows_learned=20)
    path = tmp_path / "model.liquid"
    path.write_bytes(source.get("/model").content)
    source.stop()
    settings = topics.settings | {"start_from": path}
    keyed = start_service(**settings, name=f"{topic}-keyed", key_field="card")
    assert "key_field cannot resume" in wait_for_fatal_error(keyed)

    topics.send_rows(range(20, 30))
    with broker.open_admin_client() as admin:
        admin.delete_records({TopicPartition(topics.events, 0): 25})
        assert "offsets 20 to 24" in wait_for_fatal_error(start_service(**settings, name=f"{topic}-deleted"))
        admin.delete_topics([topics.labels])
        broker.wait_until(lambda: topics.labels not in admin.list_topics(), "the deletion of the topic")
    broker.create_topic(topics.labels)
    assert "another topic named" in wait_for_fatal_error(start_service(**settings, name=f"{topic}-recreated"))
    service = start_service(**settings, name=f"{topic}-explicit", start_at="earliest")
    assert wait_for_join(service, waiting=5)["rows_learned"] == 20
