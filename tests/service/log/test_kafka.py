"""Interoperability with third-party producers and cluster configurations."""

import json
from contextlib import closing, suppress
from pathlib import Path

import pytest
from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from liquid_service.client import KafkaSender, encode_json
from liquid_service.errors import FatalError
from liquid_service.log.kafka.client_factory import KafkaClientFactory
from liquid_service.settings import KafkaSettings
from tests.processes import REPOSITORY_ROOT, find_free_port, require_program, run_command, wait_until
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    train_reference_model,
)
from tests.service.harness import KafkaBroker
from tests.streams import decompress_snapshot

CODECS = ["gzip", "snappy", "lz4", "zstd"]


def test_kcat_messages_are_learned_in_every_codec_and_tombstones_are_skipped(
    start_service, broker, kafka_settings, topic
):
    service = start_service(**kafka_settings)
    kcat = [require_program("kcat"), "-P", "-b", broker.address, "-t", topic, "-K", "|"]
    for batch_index, codec in enumerate(CODECS):
        run_command(*kcat, "-z", codec, "-Z", input=f"key|{encode_batch(batch_index).decode()}\r\nkey|\n")
    lines = f"key|{encode_batch(4).decode()}\n" * 2 + "key|\n"
    run_command(*kcat, "-H", "idempotency-key=a", "-H", "empty", input=lines)
    service.wait_for_status(offsets={"0": 11}, rejected=0, retries=1, lag=0)
    assert_serves_model(service, train_reference_model(range(5)))


def test_java_producer_messages_are_learned_in_every_codec_and_tombstones_are_skipped(
    start_service, broker, kafka_settings, topic
):
    service = start_service(**kafka_settings)
    class_path = run_command(REPOSITORY_ROOT / "scripts" / "kafka", "fetch").strip()
    bodies = [encode_batch(batch_index).decode() for batch_index in range(5)]
    source_file = Path(__file__).with_name("Produce.java")
    run_command("java", "-XX:TieredStopAtLevel=1", "-cp", class_path, source_file, broker.address, topic, *bodies)
    service.wait_for_status(offsets={"0": 10}, rejected=0)
    assert_serves_model(service, train_reference_model(range(5)))


def test_aborted_transactions_are_not_learned_and_markers_leave_no_lag(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings)
    with closing(broker.cluster.create_producer(transactional_id=topic)) as producer:
        producer.init_transactions()
        for batch_index in range(4):
            producer.begin_transaction()
            producer.send(topic, encode_batch(batch_index)).get(60)
            if batch_index % 2:
                producer.abort_transaction()
            else:
                producer.commit_transaction()
    service.wait_for_status(offsets={"0": 8}, lag=0)
    assert_serves_model(service, train_reference_model([0, 2]))


def test_existing_and_added_partitions_are_read_exactly_once(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic, partitions=4)
    service = start_service(**kafka_settings)
    for partition, codec in enumerate(CODECS):
        broker.produce_messages(topic, map(encode_batch, range(5)), partition, compression_type=codec)
    service.wait_for_status(rows_learned=320)
    with broker.open_admin_client() as admin:
        admin.create_partitions({topic: 6})
    wait_until(lambda: "5" in service.get_status()["offsets"] or len(service.node.get_lag()) == 6, "the new partitions")
    broker.produce_messages(topic, [encode_batch(0)], 5)
    service.wait_for_status(rows_learned=336)
    service.stop()
    broker.produce_messages(topic, [encode_batch(0)], 4)
    offsets = {"0": 5, "1": 5, "2": 5, "3": 5, "4": 1, "5": 1}
    assert start_service(**kafka_settings).wait_for_status(offsets=offsets)["rows_learned"] == 352


def test_invalid_messages_are_dead_lettered_and_training_continues(start_service, broker, kafka_settings, topic):
    service = start_service(**kafka_settings, max_classes=5)
    too_many_classes = encode_json([{"a": 1}] * 6, [f"id {index}" for index in range(6)])
    broker.produce_messages(
        topic, [encode_batch(0), b"\x00\xff{", b'{"X": [{"a": 1}], "y": []}', too_many_classes, encode_batch(1)]
    )
    assert_serves_model(service, train_reference_model(range(2)))
    assert service.get_status()["rejected"] == 3
    assert service.get_metrics()["liquid_rejected_total{reason=malformed,source=log}"] == 1
    assert [fields["offset"] for fields in service.wait_for_dead_letters(3)] == [1, 2, 3]
    dead_letters = broker.consume_messages(f"{topic}-dead-letters")
    assert dead_letters[0].value == b"\x00\xff{"
    headers = [dict(message.headers) for message in dead_letters]
    assert [(fields["partition"], fields["offset"], fields["code"]) for fields in headers] == [
        (b"0", b"1", b"malformed"),
        (b"0", b"2", b"invalid"),
        (b"0", b"3", b"limit"),
    ]
    assert b"more than 5 classes" in headers[2]["reason"]


def test_body_above_the_topic_size_limit_returns_413(start_service, broker, kafka_settings, topic):
    with broker.open_admin_client() as admin:
        admin.create_topics({topic: {"configs": {"max.message.bytes": "2000"}}}, wait_for_metadata=True)
    service = start_service(**kafka_settings)
    response = service.post("/learn", content=encode_json(*generate_batch(0, row_count=1000)))
    assert response.status_code == 413
    assert "max.message.bytes" in response.text
    service.post_and_parse("/learn", encode_batch(0))
    assert_serves_model(service, train_reference_model([0]))


def test_predict_topic_requests_are_served_on_the_predictions_topic(start_service, broker, kafka_settings, topic):
    trainer = start_service(**kafka_settings)
    broker.produce_messages(topic, map(encode_batch, range(10)))
    replica = start_service(**kafka_settings, role="replica")
    replica.wait_for_status(rows_learned=160)
    replica.stop()
    broker.create_topic(f"{topic}-in")
    requests = [
        json.dumps({"X": PROBE_ROWS[:2], "ids": [1, 2]}).encode(),
        b"nonsense",
        json.dumps({"x": PROBE_ROWS[1]}).encode(),
    ]
    broker.produce_messages(f"{topic}-in", requests, key=b"customer")
    broker.create_topic(f"{topic}-predictions")
    start_service(**kafka_settings, role="replica", predict_topic=f"{topic}-in")

    messages = broker.wait_for_messages(f"{topic}-predictions", min_count=2)
    assert [message.key for message in messages] == [b"customer"] * 2
    responses = [json.loads(message.value) for message in messages]
    assert [(response["offset"], response.get("ids"), response["predictions"]) for response in responses] == [
        (0, [1, 2], ["ant", "bee"]),
        (2, None, ["bee"]),
    ]
    (dead_letter,) = broker.wait_for_messages(f"{topic}-dead-letters", min_count=1)
    assert dict(dead_letter.headers)["topic"] == f"{topic}-in".encode()
    broker.produce_messages(topic, [b'{"ids": [1, 2], "y": ["ant", "bee"]}'])
    trainer.wait_for_status(rows_learned=162)


def try_login(settings):
    with suppress(FatalError), closing(KafkaClientFactory(KafkaSettings(**settings)).create_admin()):
        return True


@pytest.fixture
def scram_settings(tmp_path):
    """Client settings for a new broker that requires SCRAM over TLS."""
    require_program("java")
    broker = KafkaBroker(tmp_path / "kafka")
    port = find_free_port()
    key = tmp_path / "key.pem"
    certificate = tmp_path / "ca.pem"
    run_command(
        *[require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=broker"],
        *["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
    )
    (tmp_path / "store.pem").write_text(key.read_text() + certificate.read_text())
    (broker.directory / "extra.properties").write_text(f"""
listeners=PLAINTEXT://{broker.address},SASL_SSL://127.0.0.1:{port},CONTROLLER://127.0.0.1:{broker.controller_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PEM
ssl.keystore.location={tmp_path / "store.pem"}
""")
    try:
        with broker.start().open_admin_client() as admin:
            user = UserScramCredentialUpsertion("liquid", ScramMechanism.SCRAM_SHA_512, "hunter-2")
            admin.alter_user_scram_credentials([user])
        settings = {
            "kafka": f"127.0.0.1:{port}",
            "kafka_security_protocol": "SASL_SSL",
            "kafka_username": "liquid",
            "kafka_password": "hunter-2",
            "kafka_ca_file": certificate,
        }
        broker.wait_until(lambda: try_login(settings), "the broker to load the credentials")
        yield settings
    finally:
        broker.kill()


def test_scram_over_tls_authenticates_and_leaks_no_secret(start_service_process, start_service, scram_settings):
    with KafkaSender(KafkaSettings(**scram_settings)) as sender:
        sender.send(encode_batch(0))
    service = start_service_process(**scram_settings, teach_token="teach-me", predict_token="ask-me", log_level="debug")
    service.token = "ask-me"
    service.post_and_parse("/learn", encode_batch(1), token="teach-me")
    assert service.post("/learn", content=encode_batch(2), token="teach-me-not").status_code == 401
    assert_serves_model(service, train_reference_model(range(2)))
    outputs = [service.get(path).text for path in ("/status", "/metrics", "/live.json", "/snapshots", "/openapi.json")]
    assert service.stop() == 0
    outputs += [
        decompress_snapshot(file.read_bytes()).decode("latin-1") for file in service.state_dir.rglob("*.liquid")
    ]
    assert not [secret for secret in ("hunter-2", "teach-me", "ask-me") if secret in "".join([service.log, *outputs])]

    unauthenticated_service = start_service(**scram_settings | {"kafka_password": "hunter-3"})
    assert "Kafka refused the login" in str(unauthenticated_service.node.fatal_error)
    with pytest.raises(OSError, match="certificate"):
        KafkaSender(KafkaSettings(**scram_settings | {"kafka_ca_file": None}))
