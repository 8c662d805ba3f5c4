"""State that released versions wrote. The archives in tests/service/stored must never be regenerated."""

import base64
import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from liquid_service.monitoring.history import _HistoryState
from liquid_service.settings import Settings
from liquid_service.state.trainer_state import TrainerState
from liquid_stream.snapshot import read_extra
from tests.processes import wait_until
from tests.service.drifting_stream import PROBE_ROWS, encode_batch, generate_batch


def unpack_state(name, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / name, tmp_path / "stored")
    return tmp_path / "stored"


def assert_restored(service, state_directory):
    """Compare the service with what release e5cac23 reported before it stopped."""
    expected = json.loads((state_directory / "expected.json").read_text())
    status = service.wait_for_status(**{name: expected[name] for name in ("rows_learned", "offsets", "model_version")})
    assert status["late_labels"].items() >= expected["late_labels"].items()
    probabilities = service.post_and_parse("/predict", {"X": PROBE_ROWS})["probabilities"]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)
    assert sum(point["scored"] for point in service.get("/live.json").json()["points"]) == expected["rows_learned"]


def test_format_1_state_directory_opens(start_service, tmp_path):
    """Its snapshot has five batches with their keys and one waiting row. Its log has a sixth batch."""
    service = start_service(state_dir=unpack_state("state-v1.zip", tmp_path), max_waiting_seconds=1e12)
    service.post_and_parse("/learn", encode_batch(0), headers={"Idempotency-Key": "batch-0"})
    service.post_and_parse("/label", {"ids": "waiting", "y": "ant"})
    service.wait_for_status(rows_learned=97, retries=1, rejected=0)
    assert service.post_and_parse("/predict", {"X": PROBE_ROWS[:2]})["predictions"] == ["ant", "bee"]


def test_format_2_state_directory_opens(start_service, tmp_path):
    """It has 41 learned batches, idempotency keys, the waiting batches 41 to 43, and a label for the id "early"."""
    state_directory = unpack_state("state-v2.zip", tmp_path)
    service = start_service(state_dir=state_directory, max_waiting_seconds=1e12)
    assert_restored(service, state_directory)
    service.post_and_parse("/learn", encode_batch(39), headers={"Idempotency-Key": "batch-39"})
    service.post_and_parse("/label", {"ids": "40-0", "y": generate_batch(40)[1][0]})
    for batch_index in 41, 42, 43:
        service.post_and_parse(
            "/label", {"ids": [f"{batch_index}-{index}" for index in range(16)], "y": generate_batch(batch_index)[1]}
        )
    service.post_and_parse("/predict", {"x": PROBE_ROWS[0], "ids": "early"})
    late_labels = service.wait_for_status(rows_learned=656 + 48 + 1, retries=1, rejected=0)["late_labels"]
    assert (late_labels["waiting"], late_labels["early"], late_labels["duplicate"]) == (0, 0, 1)
    assert service.post_and_parse("/predict", {"X": PROBE_ROWS})["predictions"] == ["ant", "bee", "cow", "dog"]


@pytest.fixture
def delete_stored_topics(broker):
    """The topics' names are part of the stored state, so the next test needs them too."""
    yield
    with broker.open_admin_client() as admin:

        def list_stored_topics():
            return [topic for topic in admin.list_topics() if topic.startswith("stored-")]

        admin.delete_topics(list_stored_topics())
        wait_until(lambda: not list_stored_topics(), "the deletion of the topics")


@pytest.mark.usefixtures("delete_stored_topics")
@pytest.mark.parametrize("source", ["state directory", "topics"])
def test_format_2_kafka_state_opens(start_service, broker, tmp_path, source):
    """It has a partial step of 54 rows, and 7,990 waiting rows, most of them in a sealed segment."""
    state_directory = unpack_state("kafka-state-v2.zip", tmp_path)
    records = json.loads((state_directory / "topics.json").read_text())
    for topic in "stored-events", "stored-labels", *records["internal"]:
        broker.create_topic(topic)
    broker.produce_records(records["input"])
    if source == "topics":
        with closing(broker.cluster.create_producer()) as producer:
            for topic, messages in records["internal"].items():
                for key, value, text_headers in messages:
                    headers = [(name, text.encode()) for name, text in text_headers]
                    producer.send(topic, bytes.fromhex(value), key and bytes.fromhex(key), headers).get(60)
    service = start_service(
        kafka=broker.address,
        topic="stored-events",
        label_topic="stored-labels",
        label_field="kind",
        id_field="id",
        state_dir=state_directory if source == "state directory" else tmp_path / "empty",
    )
    assert_restored(service, state_directory)
    assert service.get_metrics()["liquid_snapshots_total{outcome=loaded}"] >= 1
    labels = [{"id": f"w{index}", "kind": ["ant", "bee"][index % 2]} for index in range(10, 8000)]
    broker.produce_records([("stored-labels", labels, records["input"][-1][2] + 1)])
    assert service.wait_for_status(rows_learned=8300, rejected=0)["late_labels"]["waiting"] == 0
    assert service.post_and_parse("/predict", {"X": PROBE_ROWS[:2]})["predictions"] == ["ant", "bee"]


def test_format_2_history_keeps_its_renamed_fields(tmp_path):
    data = max((unpack_state("state-v2.zip", tmp_path) / "snapshots").glob("*.liquid")).read_bytes()
    stored = json.loads(base64.b64decode(read_extra(data)["service"]["story"]))
    history = msgspec.json.decode(TrainerState.from_bytes(data, Settings()).history, type=_HistoryState)
    assert history.writer_id == stored["writer"] != ""
    assert history.recent_scores == stored["figures"] != {}
    assert history.interval_seconds == stored["step"]
    assert json.loads(TrainerState.from_bytes(data, Settings()).history).keys() == set(_HistoryState.__struct_fields__)
