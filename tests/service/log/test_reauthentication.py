"""SASL re-authentication (KIP-368) against a real broker, with a token endpoint whose subject changes."""

import base64
import json
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler

import pytest
from kafka import TopicPartition

from liquid_service.client import HttpSender
from liquid_service.errors import UnavailableError
from liquid_service.log.kafka.client_factory import KafkaClientFactory, describe_topic, translate_kafka_errors
from liquid_service.settings import KafkaSettings
from tests.processes import find_free_port, wait_until
from tests.service.drifting_stream import assert_serves_model, encode_batch, train_reference_model
from tests.service.harness import KafkaBroker, run_http_server, run_server, wait_for_fatal_error
from tests.service.log.test_managed_kafka import OAUTH_SETTINGS

LOGIN_ERROR = "Kafka refused the login: check kafka_username and kafka_password"


@pytest.fixture(scope="module")
def oauth_broker(tmp_path_factory):
    """A broker with an OAUTHBEARER listener at `oauth_address`, whose sessions expire after 2 seconds."""
    broker = KafkaBroker(tmp_path_factory.mktemp("kafka"))
    broker.oauth_address = f"127.0.0.1:{find_free_port()}"
    login_module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    (broker.directory / "extra.properties").write_text(f"""
listeners=PLAINTEXT://{broker.address},USERS://{broker.oauth_address},CONTROLLER://127.0.0.1:{broker.controller_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,USERS:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=OAUTHBEARER
listener.name.users.oauthbearer.sasl.jaas.config={login_module} required unsecuredLoginStringClaim_sub="broker";
connections.max.reauth.ms=2000
""")
    with run_server(broker):
        yield broker


@pytest.fixture
def token_endpoint():
    """Issues each token to a new subject, as MSK IAM does when the role's session name changes."""

    class TokenEndpoint(BaseHTTPRequestHandler):
        issues_expired_tokens = False

        def get_response(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            issue_time = time.time() - (3600 if self.issues_expired_tokens else 1)
            payload = {"sub": f"session-{time.monotonic_ns()}", "iat": issue_time, "exp": issue_time + 600}
            parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, payload))
            token = "".join(part.decode().rstrip("=") + "." for part in parts)
            return 200, json.dumps({"access_token": token, "expires_in": 1}).encode()

    with run_http_server(TokenEndpoint) as TokenEndpoint.url:
        yield TokenEndpoint


@pytest.fixture
def login_settings(oauth_broker, token_endpoint):
    credentials = {"kafka_username": "liquid", "kafka_password": "secret", "kafka_token_url": token_endpoint.url}
    return OAUTH_SETTINGS | credentials | {"kafka": oauth_broker.oauth_address}


@pytest.fixture(autouse=True)
def capture_kafka_warnings(caplog):
    """Restore the level of the `kafka` logger, which commands that other tests run in this process silence."""
    caplog.set_level("WARNING", "kafka")


def count_principal_changes(caplog):
    return sum("re-authentication failed" in message and "change principals" in message for message in caplog.messages)


def test_clients_retry_requests_when_the_principal_changes(oauth_broker, login_settings, topic, caplog):
    oauth_broker.create_topic(topic)
    cluster = KafkaClientFactory(KafkaSettings(**login_settings))
    partition = TopicPartition(topic, 0)
    sent_values = []
    received_values = []
    with (
        closing(cluster.create_producer(transactional_id=topic)) as producer,
        closing(cluster.create_consumer(auto_offset_reset="earliest")) as consumer,
        translate_kafka_errors(),
    ):
        producer.init_transactions()
        consumer.assign([partition])

        def receive_values():
            received_values.extend(record.value for record in consumer.poll(10).get(partition, ()))
            return len(received_values) >= len(sent_values)

        def exchange_value():
            sent_values.append(b"%d" % len(sent_values))
            producer.begin_transaction()
            producer.send(topic, sent_values[-1])
            producer.commit_transaction()
            receive_values()
            return count_principal_changes(caplog) >= 8

        wait_until(exchange_value, "8 principal changes", max_poll_seconds=0.05)
        wait_until(receive_values, "all records")
    assert received_values == sent_values


def test_admin_client_reconnects_when_the_principal_changes(oauth_broker, login_settings, topic, caplog):
    oauth_broker.create_topic(topic)
    with closing(KafkaClientFactory(KafkaSettings(**login_settings)).create_admin()) as admin:

        def try_describe_topic():
            with suppress(UnavailableError), translate_kafka_errors():
                return describe_topic(admin, topic)

        def send_requests():
            for _ in range(50):
                try_describe_topic()
            return count_principal_changes(caplog) >= 2

        wait_until(send_requests, "2 principal changes", max_poll_seconds=0.05)
        assert wait_until(try_describe_topic, "the topic's description")[1] == [0]


def test_service_survives_principal_changes_and_stops_on_a_refused_login(
    start_service, login_settings, token_endpoint, topic, caplog
):
    service = start_service(**login_settings, topic=topic)

    def wait_for_principal_changes():
        expected_count = count_principal_changes(caplog) + 4
        wait_until(
            lambda: service.node.fatal_error or count_principal_changes(caplog) >= expected_count,
            "4 principal changes",
        )
        assert service.node.fatal_error is None

    wait_for_principal_changes()
    # The first write uses an admin client, which does not retry a request if its session expires. `HttpSender` does.
    HttpSender(service.url).send(encode_batch(0))
    wait_for_principal_changes()
    service.post_and_parse("/learn", encode_batch(1))
    assert_serves_model(service, train_reference_model(range(2)))

    token_endpoint.issues_expired_tokens = True
    assert wait_for_fatal_error(service) == LOGIN_ERROR


def test_login_refused_at_startup_stops_the_service(start_service, login_settings, token_endpoint, topic):
    token_endpoint.issues_expired_tokens = True
    assert wait_for_fatal_error(start_service(**login_settings, topic=topic)) == LOGIN_ERROR
