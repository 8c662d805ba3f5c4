"""A real broker and real service processes, for tests and benchmarks."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx
from kafka import TopicPartition
from kafka.errors import KafkaError
from prometheus_client.parser import text_string_to_metric_families

from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log.kafka.client_factory import KafkaClientFactory
from liquid_service.log.kafka.follower import SnapshotFollower
from liquid_service.log.kafka.topics import ModelTopics
from liquid_service.monitoring.monitor import LATE_LABEL_OUTCOMES
from liquid_service.settings import KafkaSettings
from tests.processes import HTTP_CLIENT, REPOSITORY_ROOT, find_free_port, require_program, wait_until
from tests.service.forked_command import ForkedCommand

ZERO_JOIN_COUNTS = dict.fromkeys(("waiting", "labelled", "early", *LATE_LABEL_OUTCOMES), 0)
"""The `late_labels` field of /status when every count is 0."""
LONG_LEASE_SECONDS = 90
"""The `lease_seconds` of a standby that must not take over from a trainer that is only slow."""
SHORT_LEASE_SECONDS = 1
"""The `lease_seconds` of the only trainer, if its predecessor has not released the lease."""


class ManagedProcess:
    """A subprocess that can be killed and restarted. Its stdout and stderr are appended to `log_file`."""

    def __init__(self, log_file):
        self.log_file = Path(log_file)
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        self.process = None
        self._log_offset = 0

    def spawn_command(self, command, **environment):
        """Start `command` with `environment` added to this process's variables, of which LIQUID_* are removed."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LIQUID_")}
        self.log_file.touch()
        self._log_offset = self.log_file.stat().st_size
        self.process = self._create_process(command, inherited | environment)

    def _create_process(self, command, environment):
        with self.log_file.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    @property
    def log(self):
        """The output since the last start."""
        return self.log_file.read_bytes()[self._log_offset :].decode(errors="replace")

    def wait_until(self, predicate, description, timeout_seconds=180):
        """Return the first truthy result of `predicate`, retrying on connection errors. Fail if the process exits."""

        def evaluate_predicate():
            assert self.process.poll() is None, f"process exited with status {self.process.returncode}"
            with suppress(httpx.TransportError, ConnectionError, UnavailableError):
                return predicate()

        try:
            return wait_until(evaluate_predicate, description, timeout_seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-5000:]}") from None

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        return self.process.wait(60)


class KafkaBroker(ManagedProcess):
    """A Kafka node on free loopback ports, with its data in `directory`. `cluster` creates clients for it."""

    def __init__(self, directory):
        super().__init__(Path(directory) / "broker.log")
        self.directory = Path(directory)
        self.port = find_free_port()
        self.controller_port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.cluster = KafkaClientFactory(KafkaSettings(kafka=self.address))
        self.environment = {"KAFKA_CONTROLLER_PORT": str(self.controller_port)}

    def spawn_process(self):
        command = [REPOSITORY_ROOT / "scripts" / "kafka", "start", self.directory, str(self.port)]
        self.spawn_command(command, **self.environment)

    def start(self):
        self.spawn_process()
        return self.wait_until_ready()

    def wait_until_ready(self):
        def probe_port():
            with socket.create_connection(("127.0.0.1", self.port)):
                return True

        def probe_admin_api():
            with self.open_admin_client():
                return True

        self.wait_until(probe_port, "the broker's port", timeout_seconds=600)
        self.wait_until(probe_admin_api, "the broker's admin API")
        return self

    def wait_for_group_coordinator(self):
        """Wait until group offsets can be committed. A trainer repeats a failed commit only with its next snapshot."""

        def probe_coordinator():
            with suppress(KafkaError), self.open_admin_client() as admin:
                return "probe" in admin.list_group_offsets("probe")

        self.wait_until(probe_coordinator, "the group coordinator")

    def wait_for_resignation(self, service):
        """Wait until the last heartbeat of the stopped `service` is readable, so that its successor does not stand by.

        The broker writes a transaction's markers after it acknowledges the commit.
        """
        topics = ModelTopics.from_settings(service.node.settings)
        with closing(SnapshotFollower(self.cluster, topics, None)) as follower:

            def has_resigned():
                follower.read_to_end()
                return follower.heartbeat and follower.heartbeat.resigned

            wait_until(has_resigned, "the trainer's last heartbeat")

    def open_admin_client(self):
        return closing(self.cluster.create_admin())

    def create_topic(self, topic, partitions=1):
        with self.open_admin_client() as admin:
            self.cluster.ensure_topic(admin, topic, partitions)

    def produce_messages(self, topic, bodies, partition=0, key=None, headers=None, **config):
        with closing(self.cluster.create_producer(**config)) as producer:
            futures = [producer.send(topic, body, key, headers, partition) for body in bodies]
            for future in futures:
                future.get(60)

    def produce_records(self, records):
        """Send tuples of (topic, value[, timestamp_seconds[, key[, partition]]]), and wait for the acknowledgements.

        A value that is not `bytes` is encoded as JSON.
        """

        def send_record(topic, value, timestamp_seconds=None, key=None, partition=0):
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            timestamp_ms = None if timestamp_seconds is None else round(1000 * timestamp_seconds)
            return producer.send(topic, data, key, partition=partition, timestamp_ms=timestamp_ms)

        with closing(self.cluster.create_producer(linger_ms=5)) as producer:
            futures = [send_record(*record) for record in records]
            for future in futures:
                future.get(60)

    def consume_messages(self, topic):
        """Return all committed messages of partition 0 of `topic`."""
        partition = TopicPartition(topic, 0)
        messages = []
        with closing(self.cluster.create_consumer(auto_offset_reset="earliest")) as consumer:
            consumer.assign([partition])
            end_offset = consumer.end_offsets([partition])[partition]
            while consumer.position(partition) < end_offset:
                messages += consumer.poll(100).get(partition, [])
        return messages

    def wait_for_messages(self, topic, min_count):
        """Wait until partition 0 of `topic` has at least `min_count` committed messages, and return all of them."""

        def poll_messages():
            messages = self.consume_messages(topic)
            return messages if len(messages) >= min_count else None

        return wait_until(poll_messages, f"{min_count} messages on {topic}")


@contextmanager
def run_kafka_cluster(broker_count, directory):
    """Yield a list of running brokers. Each is also a controller, and has a replica of every partition."""
    brokers = [KafkaBroker(Path(directory) / f"kafka-{index}") for index in range(broker_count)]
    voters = [f"{node_id}@127.0.0.1:{broker.controller_port}" for node_id, broker in enumerate(brokers, 1)]
    shared_properties = (
        f"controller.quorum.voters={','.join(voters)}\n"
        f"min.insync.replicas={broker_count // 2 + 1}\n"
        f"default.replication.factor={broker_count}\n"
        f"offsets.topic.replication.factor={broker_count}\n"
        f"transaction.state.log.replication.factor={broker_count}\n"
    )
    try:
        for node_id, broker in enumerate(brokers, 1):
            (broker.directory / "extra.properties").write_text(f"node.id={node_id}\n{shared_properties}")
            broker.environment["KAFKA_CLUSTER_ID"] = "bGlxdWlkLXN0cmVhbS0wMQ"
            broker.spawn_process()
        yield [broker.wait_until_ready() for broker in brokers]
    finally:
        for broker in brokers:
            broker.kill()


class SchemaRegistryProcess(ManagedProcess):
    """An Apicurio schema registry, whose Confluent-compatible API is at `url`."""

    def __init__(self, directory):
        super().__init__(Path(directory) / "registry.log")
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}/apis/ccompat/v7"

    def start(self):
        self.spawn_command([REPOSITORY_ROOT / "scripts" / "registry", "start", str(self.port)])
        self.wait_until(lambda: HTTP_CLIENT.get(f"{self.url}/subjects").is_success, "the registry", 600)
        return self


@contextmanager
def run_server(server):
    """Start and yield a `KafkaBroker` or a `SchemaRegistryProcess`. It is killed on exit, even if it fails to start."""
    require_program("java")
    require_program("mvn")
    try:
        yield server.start()
    finally:
        server.kill()


@contextmanager
def run_http_server(handler):
    """Serve `handler` on loopback and yield the URL. `handler.get_response` must return (status code, JSON bytes)."""

    def handle_request(self):
        status, body = self.get_response()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    handler.do_GET = handler.do_POST = handle_request
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class ServiceTestClient:
    """An HTTP client for the service at `url`. It sends `token`, if set, as the default bearer token."""

    url = None
    token = None
    http = HTTP_CLIENT

    def request(self, method, path, token=None, headers=None, **options):
        token = token or self.token
        authorization = {"Authorization": f"Bearer {token}"} if token else {}
        return self.http.request(method, self.url + path, headers=authorization | (headers or {}), **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, **options):
        return self.request("POST", path, **options)

    def post_and_parse(self, path, body, **options):
        """POST `body`, assert status 200 and return the parsed response. A body that is not `bytes` is sent as JSON."""
        if isinstance(body, bytes):
            response = self.post(path, content=body, **options)
        else:
            response = self.post(path, json=body, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def get_status(self):
        return self.get("/status").raise_for_status().json()

    def get_metrics(self):
        """Return the sample values of /metrics, keyed by `name` or by `name{label=value,...}` with sorted labels."""
        values = {}
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
                key = f"{sample.name}{{{labels}}}" if labels else sample.name
                values[key] = sample.value
        return values

    def wait_until(self, predicate, description, timeout_seconds=180):
        return wait_until(predicate, description, timeout_seconds)

    def wait_for_status(self, timeout_seconds=180, **expected):
        """Poll /status until its fields equal `expected`, and return it."""
        status = {}

        def poll_status():
            status.update(self.get_status())
            return all(status[name] == value for name, value in expected.items())

        try:
            self.wait_until(poll_status, expected, timeout_seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\nthe last status was {status}") from None
        return status

    def wait_for_snapshot(self):
        """Wait until the latest snapshot has the service's current offsets, and return its entry in /status."""

        def get_current_snapshot():
            status = self.get_status()
            snapshot = status["snapshot"]
            return snapshot if snapshot and snapshot["offsets"] == status["offsets"] else None

        return self.wait_until(get_current_snapshot, "a snapshot")

    def wait_for_dead_letters(self, min_count):
        """Wait for a current snapshot and for at least `min_count` dead letters, and return all of them.

        Kafka acknowledges the snapshot's transaction before its dead letters become readable.
        """

        def poll_dead_letters():
            dead_letters = self.get("/dead-letters").raise_for_status().json()["dead_letters"]
            return dead_letters if len(dead_letters) >= min_count else None

        self.wait_for_snapshot()
        return self.wait_until(poll_dead_letters, f"{min_count} dead letters")


class ServiceProcess(ManagedProcess, ServiceTestClient):
    """`liquid-stream serve` as a subprocess, which receives `settings` as environment variables."""

    command = (sys.executable, "-m", "liquid_service", "serve")

    def __init__(self, directory, **settings):
        super().__init__(Path(directory) / "service.log")
        self.settings = {"port": 0, "state_dir": Path(directory) / "state"} | settings
        self.state_dir = Path(self.settings["state_dir"])

    def spawn_process(self, **overrides):
        self.settings |= overrides
        environment = {
            f"LIQUID_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
            for name, value in self.settings.items()
            if value is not None
        }
        self.spawn_command(self.command, **environment)
        return self

    def start(self, **overrides):
        """Spawn the process with `overrides` applied to its settings, and wait until it is ready."""
        self.spawn_process(**overrides)
        self.url = self.wait_until(lambda: re.search(r"Serving on (\S+)\n", self.log), "the service's URL")[1]
        self.wait_until(lambda: self.get("/readyz").status_code == 200, "/readyz")
        return self

    def get_startup_error(self, **overrides):
        """Spawn the process, assert that it exits with status 1 and no traceback, and return its last log line."""
        self.spawn_process(**overrides)
        assert self.process.wait(180) == 1, self.log
        assert "Traceback" not in self.log
        return self.log.splitlines()[-1]


class ForkedServiceProcess(ServiceProcess):
    """A `ServiceProcess` that starts with its modules and kernels loaded."""

    command = ("serve",)

    def _create_process(self, command, environment):
        return ForkedCommand(command, environment, self.log_file)


def wait_for_fatal_error(service):
    """Wait until a service from `start_service` stops with a `FatalError`, and return the error's message."""
    wait_until(service.node.stop_event.is_set, "the service to stop")
    service.stop()
    assert isinstance(service.node.fatal_error, FatalError)
    return str(service.node.fatal_error)


def corrupt_file(file):
    """Flip one bit in the middle of `file`."""
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def list_snapshot_files(service):
    return sorted((service.state_dir / "snapshots").glob("*.liquid"))
