"""Comparison, promotion and its undo, against a real broker."""

import json
from functools import partial

import numpy as np
import pytest

from liquid_service.cli import main
from liquid_service.client import encode_json
from liquid_service.state.trainer_state import parse_snapshot_metadata
from liquid_stream.probability_scores import get_true_class_probabilities
from tests.service.cutover.event_topics import ROWS, train_on_events, wait_for_join
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    train_reference_model,
)
from tests.service.harness import LONG_LEASE_SECONDS


def wait_for_saved_rows(service, row_count):
    """Wait until followers can read a snapshot with `row_count` rows: a commit precedes its visibility."""
    name = service.node.settings.model_name

    def has_snapshot():
        snapshots = service.node.log.read_snapshots(name, None)
        return snapshots and parse_snapshot_metadata(snapshots[0]).info.rows_learned == row_count

    service.wait_until(has_snapshot, f"a snapshot with {row_count} rows")


def assert_refused(service, path, body, status_code, expected_message):
    response = service.post(path, json=body)
    assert (response.status_code, expected_message in response.text) == (status_code, True), response.text


def test_promotion_and_undo_learn_and_publish_each_row_once_on_every_process(start_service, topics, topic):
    settings = topics.publishing_settings | {"n_voters": 4, "columns": "b=ignore", "lease_seconds": LONG_LEASE_SECONDS}
    champion = start_service(**settings)
    standby = start_service(**settings)
    replica = start_service(**settings, role="replica")
    challenger = start_service(**topics.settings, name=f"{topic}-2", n_voters=6, max_waiting_bytes=200_000)
    topics.send_rows(range(400), range(300))
    wait_for_join(challenger, joined=300, waiting=100)
    challenger.stop()
    wait_for_saved_rows(champion, 300)
    topics.send_rows(range(400, 450), range(300, 350))  # the champion is now ahead of the challenger
    wait_for_join(champion, joined=350, waiting=100)
    standby.wait_for_status(rows_learned=350)

    assert_refused(replica, "/promote", {"challenger": f"{topic}-2"}, 409, "active trainer")
    assert main(["promote", f"{topic}-2", "--url", champion.url]) == 0
    topics.send_rows(range(450, 500), range(350, 500))
    promoted_model = train_on_events(range(500), n_voters=6)
    for service in champion, standby, replica:
        assert_serves_model(service, promoted_model)

    champion.stop()
    standby.wait_for_status(role="trainer")
    assert_serves_model(standby, promoted_model)
    assert_refused(standby, "/promote/undo", {"challenger": "other"}, 409, f"is the challenger {topic}-2")
    assert main(["promote", f"{topic}-2", "--undo", "--url", standby.url]) == 0
    topics.send_rows(range(500, 520))
    restored_model = train_on_events(range(520), n_voters=4, columns={"b": "ignore"})
    for service in standby, replica:
        assert_serves_model(service, restored_model)
    assert topics.wait_for_predicted_ids(519) == list(range(520))
    assert_refused(standby, "/promote/undo", {"challenger": f"{topic}-2"}, 409, "was not promoted")


def test_promotion_replaces_the_window_aggregates_and_keeps_http_messages(start_service, topics, topic):
    champion = start_service(**topics.settings, entities="card", windows="1h")
    topics.send_rows(range(40))
    champion.wait_for_status(rows_learned=40)
    champion.post_and_parse("/predict", {"x": ROWS[0][0], "ids": "served"})
    wait_for_join(champion, joined=40, waiting=1)
    isolated = start_service(**topics.settings, name=f"{topic}-isolated")
    challenger = start_service(**topics.settings, name=f"{topic}-2", champion=topic, entities="card", windows="2d")
    wait_for_join(challenger, joined=40, waiting=1)
    for service in isolated, challenger:
        wait_for_saved_rows(service, 40)

    assert_refused(champion, "/promote", {"challenger": f"{topic}-isolated"}, 409, f"--champion {topic}")
    champion.post_and_parse("/promote", {"challenger": f"{topic}-2"})
    champion.post_and_parse("/label", {"ids": "served", "y": ROWS[0][1]})
    champion.wait_for_status(rows_learned=41)
    champion.stop()
    status = wait_for_join(start_service(**topics.settings, entities="card", windows="1h"), joined=41)
    assert {"count by card, 1h", "count by card, 2d"} & status["columns"].keys() == {"count by card, 2d"}


def test_comparison_pairs_the_common_rows_and_names_the_better_model(start_service, kafka_settings, topic, capsys):
    name = f"{topic}-2"
    champion = start_service(**kafka_settings, columns="a=ignore,b=ignore,c=ignore")
    for index in range(2):
        champion.post_and_parse("/learn", encode_json(*generate_batch(index, 100)))
    challenger = start_service(**kafka_settings, name=name, start_at=f"{topic}:0=1")
    for index in range(2, 10):
        champion.post_and_parse("/learn", encode_json(*generate_batch(index, 100)))
    wait_for_saved_rows(champion, 1000)
    wait_for_saved_rows(challenger, 900)

    assert main(["compare", name, "--json", "--url", champion.url]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["rows"], comparison["conclusion"]) == (800, "challenger_better")  # it was untrained for 100
    reference = train_reference_model([generate_batch(1, 100)])
    true_probabilities = []
    for X, y in (generate_batch(index, 100) for index in range(2, 10)):
        verdict = reference.predict_learn_many(X, y)
        true_probabilities += get_true_class_probabilities(y, verdict.labels, verdict.probabilities).tolist()
    assert comparison["log_loss"]["challenger"] == pytest.approx(-np.log(true_probabilities).mean(), rel=1e-3)
    assert challenger.post_and_parse("/compare", {"challenger": topic})["conclusion"] == "champion_better"
    assert main(["compare", name, "--rows", "200", "--url", champion.url]) == 0
    assert capsys.readouterr().out.endswith(
        "The evidence is insufficient: a confidence interval needs 500 common rows, and there are 200.\n"
    )

    champion.post_and_parse("/promote", {"challenger": name})
    champion.post_and_parse("/learn", encode_batch(10))
    assert_serves_model(champion, train_reference_model([*(generate_batch(i, 100) for i in range(1, 10)), 10]))


def test_unsuitable_challenger_is_refused_and_nothing_changes(start_service, topics, topic):
    topics.send_rows(range(20))
    champion = start_service(**topics.settings)
    other_label = start_service(**topics.settings | {"label_field": "card"}, name=f"{topic}-label")
    untrained = start_service(**topics.settings, name=f"{topic}-untrained", start_at="latest")
    keyed = start_service(**topics.settings, name=f"{topic}-keyed", key_field="card")
    for service in other_label, untrained, keyed:
        service.wait_until(partial(service.node.log.read_snapshots, service.node.settings.name, None), "a snapshot")
    version = champion.wait_for_status(rows_learned=20)["model_version"]
    for name, status_code, expected_message in (
        (f"{topic}-label", 409, "label_field is card for the challenger"),
        (f"{topic}-keyed", 409, "key_field is card for the challenger"),
        (f"{topic}-untrained", 409, "has not yet learned two classes"),
        (f"{topic}-missing", 404, "there is no model named"),
        (topic, 422, "is the champion"),
        ("two words", 422, "challenger"),
    ):
        assert_refused(champion, "/promote", {"challenger": name}, status_code, expected_message)
    for path in "/compare", "/promote":
        assert_refused(keyed, path, {"challenger": topic}, 409, "key_field is set")
    assert_refused(start_service(), "/promote", {"challenger": topic}, 409, "needs --kafka")
    assert champion.get_status()["model_version"] == version
    assert champion.post_and_parse("/predict", {"X": PROBE_ROWS[:2]})["predictions"] == ["ant", "bee"]
    assert "/promote/undo" in champion.get("/openapi.json").json()["paths"]
