"""Managed brokers with OAuth, ACLs and a topic policy, and brokers that predate topic ids."""

import base64
import json
import os
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ACLResourcePatternType, ResourcePattern, ResourceType

from liquid_service.errors import FatalError
from liquid_service.log.kafka.client_factory import KafkaClientFactory, describe_topic
from liquid_service.log.kafka.oauth import OAuthTokenProvider
from liquid_service.settings import KafkaSettings
from tests.processes import REPOSITORY_ROOT, find_free_port, require_program, run_command, wait_until
from tests.service.drifting_stream import assert_serves_model, encode_batch, train_reference_model
from tests.service.harness import (
    SHORT_LEASE_SECONDS,
    ZERO_JOIN_COUNTS,
    KafkaBroker,
    ManagedProcess,
    run_http_server,
    run_server,
    wait_for_fatal_error,
)

OAUTH_SETTINGS = {"kafka_security_protocol": "SASL_PLAINTEXT", "kafka_sasl_mechanism": "OAUTHBEARER"}


class TokenEndpoint(BaseHTTPRequestHandler):
    def get_response(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"liquid:hunter-2").decode():
            return 401, b'{"error": "invalid_client"}'
        assert form == b"grant_type=client_credentials&scope=kafka"
        jwt_parts = {"alg": "none"}, {"sub": "liquid", "iat": time.time() - 1, "exp": time.time() + 600}
        encoded_parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in jwt_parts)
        token = "".join(part.decode().rstrip("=") + "." for part in encoded_parts)
        return 200, json.dumps({"access_token": token, "expires_in": 600}).encode()


@pytest.fixture
def managed_broker(tmp_path):
    """A pair of a broker with superuser access, and the client settings of a user that has no ACLs."""
    require_program("java")
    broker = KafkaBroker(tmp_path / "kafka")
    port = find_free_port()
    class_path = run_command(REPOSITORY_ROOT / "scripts" / "kafka", "fetch").strip()
    run_command(
        "javac", "-proc:none", "-cp", class_path, "-d", broker.directory, Path(__file__).with_name("Policy.java")
    )
    login_module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    (broker.directory / "extra.properties").write_text(f"""
listeners=PLAINTEXT://{broker.address},USERS://127.0.0.1:{port},CONTROLLER://127.0.0.1:{broker.controller_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,USERS:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=OAUTHBEARER
listener.name.users.oauthbearer.sasl.jaas.config={login_module} required unsecuredLoginStringClaim_sub="broker";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
create.topic.policy.class.name=Policy
""")
    with run_server(broker), run_http_server(TokenEndpoint) as url:
        broker.wait_for_group_coordinator()
        credentials = {"kafka_username": "liquid", "kafka_password": "hunter-2", "kafka_token_scope": "kafka"}
        yield broker, OAUTH_SETTINGS | credentials | {"kafka": f"127.0.0.1:{port}", "kafka_token_url": url}


def grant_operations(broker, resource_type, name, operations, pattern="LITERAL"):
    resource = ResourcePattern(ResourceType[resource_type], name, ACLResourcePatternType[pattern])
    with broker.open_admin_client() as admin:
        acls = [
            ACL("User:liquid", "*", ACLOperation[operation], ACLPermissionType.ALLOW, resource)
            for operation in operations
        ]
        assert not admin.create_acls(acls)["failed"]
        wait_until(lambda: all(admin.describe_acls(acl)[0] for acl in acls), "the broker to load the ACLs")


def test_read_acl_on_input_topics_suffices_under_oauth_and_a_topic_policy(managed_broker, start_service):
    broker, login_settings = managed_broker
    for topic in "payments", "chargebacks":
        broker.create_topic(topic)
    grant_operations(broker, "TOPIC", "fraud-", ["CREATE", "READ", "WRITE", "DELETE", "DESCRIBE_CONFIGS"], "PREFIXED")
    grant_operations(broker, "TRANSACTIONAL_ID", "fraud-trainer", ["WRITE"])
    grant_operations(broker, "GROUP", "fraud-trainer", ["READ"])
    grant_operations(broker, "TOPIC", "payments", ["READ"])
    topics = {"name": "fraud", "topic": "payments", "label_topic": "chargebacks", "predictions_topic": "fraud-out"}
    settings = login_settings | topics | {"id_field": "id", "label_field": "is_fraud", "kafka_compression": "gzip"}
    assert "chargebacks" in wait_for_fatal_error(start_service(**settings))

    grant_operations(broker, "TOPIC", "chargebacks", ["READ"])
    broker.produce_records([("payments", {"id": 1, "sum": 5}), ("chargebacks", {"id": 1, "is_fraud": True})])
    service = start_service(**settings, lease_seconds=SHORT_LEASE_SECONDS, publish_backlog=True)
    service.post_and_parse("/predict", {"x": {"sum": 2}, "ids": 2})
    service.post_and_parse("/label", {"ids": 2, "y": False})
    service.wait_for_status(rows_learned=2, late_labels=ZERO_JOIN_COUNTS | {"joined": 2})
    wait_until(lambda: broker.consume_messages("fraud-out"), "a prediction")
    with broker.open_admin_client() as admin:
        wait_until(lambda: len(admin.list_group_offsets("fraud-trainer")["fraud-trainer"]) == 3, "the group's offsets")
    with pytest.raises(FatalError, match="refused the login"):
        KafkaClientFactory(KafkaSettings(**login_settings | {"kafka_password": "guess"})).create_admin()


def test_msk_token_is_signed_with_credentials_from_the_environment(monkeypatch):
    for name, value in ("ACCESS_KEY_ID", "AKIAMADEUP"), ("SECRET_ACCESS_KEY", "x"), ("EC2_METADATA_DISABLED", "true"):
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = KafkaSettings(kafka="127.0.0.1:1", kafka_msk_region="eu-west-1", **OAUTH_SETTINGS)
    token = OAuthTokenProvider(settings).token()
    url = base64.urlsafe_b64decode(token + "==").decode()
    assert "eu-west-1" in url
    assert "AKIAMADEUP" in url


class ZooKeeperBroker(KafkaBroker):
    """Kafka 2.7, with a ZooKeeper process on `controller_port`."""

    def __init__(self, directory):
        super().__init__(directory)
        self.zookeeper = ManagedProcess(self.directory / "zookeeper.log")

    def spawn_process(self):
        environment = os.environ | {"KAFKA_VERSION": "2.7.2"}
        class_path = run_command(REPOSITORY_ROOT / "scripts" / "kafka", "fetch", env=environment).strip()
        java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", class_path]
        zookeeper_config = self.directory / "zookeeper.properties"
        server_config = self.directory / "server.properties"
        zookeeper_config.write_text(
            f"dataDir={self.directory}\nclientPortAddress=127.0.0.1\nclientPort={self.controller_port}\n"
            "admin.enableServer=false"
        )
        server_config.write_text(f"""
listeners=PLAINTEXT://{self.address}
zookeeper.connect=127.0.0.1:{self.controller_port}
zookeeper.connection.timeout.ms=180000
log.dirs={self.directory}/data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
""")
        self.zookeeper.spawn_command([*java, "org.apache.zookeeper.server.quorum.QuorumPeerMain", zookeeper_config])
        self.spawn_command([*java, "kafka.Kafka", server_config])

    def kill(self):
        super().kill()
        self.zookeeper.kill()


def test_service_resumes_on_a_broker_without_topic_ids(start_service, tmp_path):
    with run_server(ZooKeeperBroker(tmp_path / "kafka")) as broker:
        for batch_index in range(2):
            service = start_service(kafka=broker.address)
            service.post_and_parse("/learn", encode_batch(batch_index))
            assert_serves_model(service, train_reference_model(range(batch_index + 1)))
            service.stop()
        with broker.open_admin_client() as admin:
            assert describe_topic(admin, "liquid") == ("", [0])
