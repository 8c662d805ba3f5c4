"""Late labels end to end, against the real broker."""

import re
import threading
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from liquid_service.log import Record
from liquid_service.log.kafka.partition_merger import correct_order_timestamps
from liquid_stream import LiquidClassifier
from tests.processes import REPOSITORY_ROOT, wait_until
from tests.service.bulk_clients import consume_json_values, produce_json_records
from tests.service.payments import create_records, generate_payments, get_features, get_fraud_probability
from tests.service.processor_harness import DAY, HOUR, MINUTE
from tests.streams import train_in_batches

README = (REPOSITORY_ROOT / "README.md").read_text()
START_TIMESTAMP = round(time.time()) - 60 * DAY


@pytest.fixture
def topics(broker, kafka_settings, topic):
    with broker.open_admin_client() as admin:
        for name, partition_count in ("events", 2), ("labels", 1):
            broker.cluster.ensure_topic(admin, f"{topic}-{name}", partition_count, retention_ms=-1)
    names = {"topic": f"{topic}-events", "label_topic": f"{topic}-labels", "predictions_topic": f"{topic}-predictions"}
    return kafka_settings | names | {"id_field": "id", "label_field": "label"}


def send_records(broker, topic, records):
    """Send (topic suffix, value, seconds since `START_TIMESTAMP`) tuples. Events are spread over two partitions."""
    produce_json_records(
        broker,
        [
            (f"{topic}-{name}", value, START_TIMESTAMP + seconds, index % 2 if name == "events" else 0)
            for index, (name, value, seconds) in enumerate(records)
        ],
    )


def wait_for_records(service, record_count):
    """Return the status once the served model includes `record_count` records."""
    service.wait_until(lambda: sum(service.node.view.offsets.values()) == record_count, "the records")
    return service.wait_for_status(rejected=0)


def wait_for_saved_records(service, record_count):
    """Return the status once a snapshot includes `record_count` records."""
    wait_for_records(service, record_count)
    return service.wait_for_status(offsets=service.wait_for_snapshot()["offsets"], rejected=0)


@pytest.mark.parametrize("has_default", [True, False])
def test_fraud_stream_stays_calibrated_at_every_stage(start_service, broker, topics, topic, has_default):
    """Chargebacks arrive in a daily file after up to two days. Without a default label, negatives arrive in hours."""
    payments = generate_payments(54_000, 18 * DAY)
    probe = generate_payments(5000, 1, seed=1)
    rng = np.random.default_rng(0)
    chargeback_times = np.ceil(payments["time"] / DAY + rng.random(len(payments))) * DAY
    confirmation_times = np.nan if has_default else payments["time"] + rng.exponential(HOUR, len(payments))
    label_times = np.where(payments["label"], chargeback_times, confirmation_times)
    records = []
    for name, value, seconds in create_records(payments, label_times):
        clock_error = rng.choice([-3 * DAY, 50 * MINUTE, 5 * DAY]) if rng.random() < 0.002 else 0
        records.append((seconds, (name, value, seconds + clock_error)))
        if rng.random() < 0.02:
            redelivery_time = seconds + rng.choice([1, 4 * DAY])
            records.append((redelivery_time, (name, value, redelivery_time)))
    records.sort(key=lambda record: record[0])
    settings = topics | ({"default_label": "false", "label_after": "60h"} if has_default else {})
    settings["snapshot_seconds"] = HOUR  # each stage ends with the snapshot of a shutdown
    settings["publish_backlog"] = True
    reference = LiquidClassifier(seed=0)
    predictions = []

    for first_day, last_day in (0, 2), (2, 8), (8, 13), (13, 18):
        # Days pass in seconds here, so a running service would see the producer's jitter as hours of disorder.
        stage = [record for seconds, record in records if first_day * DAY <= seconds < last_day * DAY]
        send_records(broker, topic, stage)
        service = start_service(**settings)  # each stage is also a failover, to an empty state directory
        status = wait_for_records(service, sum(seconds < last_day * DAY for seconds, _ in records))
        X = get_features(probe).assign(app_version=payments["app_version"][max(status["rows_learned"] - 1, 0)])
        response = service.post_and_parse("/predict", {"X": X.to_dict("records")})
        service.stop()
        predictions += consume_json_values(broker, topics["predictions_topic"], len(predictions))
        if last_day == 2:
            assert not has_default or status["rows_learned"] == 0
        else:
            mature = payments[: status["rows_learned"]]
            assert mature["time"].max() > (last_day - 2.6) * DAY
            actual = np.array(response["probabilities"])[:, response["labels"].index(True)]
            unlearned = mature[reference.rows_learned :]
            train_in_batches(reference, get_features(unlearned), unlearned["label"], 128)
            expected = reference.predict_proba_many(X)[True]
            stage_row_count = 3000 * (last_day - first_day)
            served = predictions[-stage_row_count:]
            # Events in a backlog are predicted in log order, so the model version advances between them.
            assert max(Counter(row["model_version"] for row in served).values()) < 5000
            fraud_probabilities = [
                get_fraud_probability(row["labels"], row["probabilities"]) for row in served if row["labels"]
            ]
            assert np.mean(fraud_probabilities) == pytest.approx(mature["label"].mean(), rel=0.2)
            assert roc_auc_score(probe["label"], actual) > roc_auc_score(probe["label"], expected) - 0.01
            assert status["scores"]["base_rate"] == pytest.approx(0.02, rel=0.3)
            assert (status["drifts"]["new"], status["label_health"]["problems"]) == (0, {})
    assert status["label_health"]["delays"][0]["label"] is True
    assert status["label_health"]["delays"][0]["p99_seconds"] == pytest.approx(2 * DAY, rel=0.15)
    assert sum(row["prediction"] is True for row in predictions) < 0.02 * len(payments) < len(predictions) / 50


def test_chargeback_command_in_the_readme_catches_fraud(start_service_process, broker):
    command = re.search(r"^liquid-stream (serve .*--label-topic chargebacks[^#`]*)", README, re.M)[1]
    arguments = command.replace("\\\n", "").replace("--kafka B", f"--kafka {broker.address}").split()
    payments = generate_payments(8000, 14 * DAY)
    records = create_records(payments, np.where(payments["label"], payments["time"] + 5 * DAY, np.nan))
    topic_names = {"events": "payments", "labels": "chargebacks"}
    field_names = {"id": "payment_id", "label": "is_fraud"}
    with broker.open_admin_client() as admin:
        for name in topic_names.values():
            broker.cluster.ensure_topic(admin, name, 1, retention_ms=-1)
    renamed_records = []
    for name, value, seconds in records:
        renamed_value = {field_names.get(field, field): item for field, item in value.items()}
        renamed_records.append((topic_names[name], renamed_value, START_TIMESTAMP + seconds, 0))
    produce_json_records(broker, renamed_records)
    service = start_service_process(start=False, snapshot_seconds=None)
    service.command = arguments
    service.start()
    service.wait_until(lambda: sum(service.get_status()["offsets"].values()) == len(records), "the records")
    status = service.get_status()
    response = service.post_and_parse(
        "/predict", {"X": [{"amount": amount, "app_version": "old"} for amount in (50, 300)]}
    )
    assert response["predictions"] == [False, True]
    assert status["label_health"]["problems"] == {}
    assert status["late_labels"]["defaulted"] > 3800


def test_rollback_with_skip_does_not_learn_the_default_labels_again(start_service, broker, topics, topic):
    payments = generate_payments(3000, 6 * DAY)
    records = create_records(
        payments, np.where(payments["label"] & (payments["time"] < 3 * DAY), payments["time"], np.nan)
    )
    early_records = [record for record in records if record[2] < 3 * DAY]
    settings = topics | {"default_label": "false", "label_after": "1d", "keep_snapshots": 100}
    # Records are sent while no service runs, so that the partitions are merged in time order.
    send_records(broker, topic, early_records)
    service = start_service(**settings)
    status_before = wait_for_saved_records(service, len(early_records))
    probe = {"X": get_features(payments)[:50].to_dict("records")}
    expected = service.post_and_parse("/predict", probe)["probabilities"]
    service.stop()
    send_records(broker, topic, [record for record in records if record[2] >= 3 * DAY])
    service = start_service(**settings, state_dir=service.state_dir)
    status_after = wait_for_saved_records(service, len(records))
    assert status_after["rows_learned"] > status_before["rows_learned"] + 1000
    service.post_and_parse("/rollback", {"snapshot": status_before["snapshot"]["id"], "mode": "skip"})
    status = service.wait_for_status(offsets=status_after["offsets"])
    assert status["rows_learned"] == status_before["rows_learned"]
    assert status["late_labels"]["waiting"] == 3000 - status_before["rows_learned"]
    assert service.post_and_parse("/predict", probe)["probabilities"] == expected


@pytest.mark.parametrize(
    ("times", "expected"),
    [([1, 300, 3, 4, 5], [1, 4, 3, 4, 5]), ([100, 101, 1, 103], [100, 101, 1, 103]), ([9, 0, 0, 10], [9, 0, 0, 10])],
)
def test_only_a_time_that_two_successors_contradict_is_corrected(times, expected):
    records = [Record("0", offset, seconds, order_timestamp=seconds) for offset, seconds in enumerate(times)]
    correct_order_timestamps(records)
    assert [record.order_timestamp for record in records] == expected


@pytest.mark.parametrize("busy_partitions", [(0, 1), (1,)])
def test_record_from_the_future_does_not_stall_its_partition(start_service, broker, topics, busy_partitions):
    service = start_service(**topics)
    stop_event = threading.Event()

    def send_events():
        with closing(broker.cluster.create_producer()) as producer:
            while not stop_event.wait(0.005):
                for partition in busy_partitions:
                    producer.send(topics["topic"], b'{"amount": 1}', partition=partition)

    sender = threading.Thread(target=send_events)
    sender.start()
    try:
        service.wait_until(lambda: service.get_status()["late_labels"]["waiting"] > 100, "the first events")
        broker.produce_records([(topics["topic"], {"id": "future", "amount": 1}, time.time() + 50 * MINUTE)])
        wait_until(
            lambda: b"future" in {message.key for message in broker.consume_messages(topics["predictions_topic"])},
            "the prediction for the event with a future timestamp",
            timeout_seconds=60,
        )
    finally:
        stop_event.set()
        sender.join()


def test_event_is_predicted_while_earlier_labels_are_still_being_learned(start_service, broker, topics):
    payments = generate_payments(40_000, 1)
    service = start_service(**topics)
    chunks = [payments[start : start + 1000] for start in range(0, len(payments), 1000)]
    broker.produce_records((topics["topic"], chunk[["id", "amount"]].to_dict("records")) for chunk in chunks)
    service.wait_until(lambda: service.get_status()["late_labels"]["waiting"] == len(payments), "the events")
    service.stop()  # a running service could learn the labels before a slow producer has sent the event
    labels = [(topics["label_topic"], chunk[["id", "label"]].to_dict("records")) for chunk in chunks]
    broker.produce_records([*labels, (topics["topic"], {"id": "urgent", "amount": 20})])
    service = start_service(**topics, state_dir=service.state_dir)
    status = service.wait_for_status(rows_learned=len(payments), lag=0)
    service.wait_for_snapshot()
    (prediction,) = (row for row in consume_json_values(broker, topics["predictions_topic"]) if row["id"] == "urgent")
    assert prediction["model_version"] < status["model_version"] - 10_000
