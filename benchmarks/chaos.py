"""Kill trainers and the broker under load, then check that every accepted row was learned exactly once.

    python -m benchmarks.chaos [--embedded | --two-topics] [--brokers 1] [--kills 100] [--broker-restarts 10] ...

The served probabilities must equal, bit for bit, those of a reference model that learned each batch once, in order.
"""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import httpx

from liquid_service.client import call
from liquid_service.errors import UnavailableError
from liquid_stream import LiquidClassifier
from tests.processes import find_free_port, wait_until
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    generate_labelled_rows,
    train_reference_model,
    train_reference_model_on_events,
)
from tests.service.harness import KafkaBroker, ServiceProcess, run_kafka_cluster

EVENT_TOPIC = "events"
LABEL_TOPIC = "labels"


class LoadGenerator:
    """Sends training batches to randomly chosen services until `stop_event` is set.

    Every fifth batch goes to /predict first, and its labels then go to /label.
    """

    def __init__(self, services: list[ServiceProcess], seed: int) -> None:
        self._services = services
        self._rng = random.Random(seed)
        self.stop_event = threading.Event()
        self.batch_count = 0
        self.retry_count = 0
        self.prediction_count = 0
        self.failed_prediction_count = 0

    def send_batches(self) -> None:
        while not self.stop_event.wait(0.01):
            if self.batch_count % 5:
                self._post_with_retries("/learn", encode_batch(self.batch_count))
            else:
                X, y = generate_batch(self.batch_count)
                ids = [f"{self.batch_count}-{row}" for row in range(len(y))]
                self._post_with_retries("/predict", json.dumps({"X": X, "ids": ids}).encode())
                self._post_with_retries("/label", json.dumps({"ids": ids, "y": y}).encode())
            self.batch_count += 1

    def _post_with_retries(self, path: str, body: bytes) -> None:
        def try_post() -> bool:
            service = self._rng.choice(self._services)
            with suppress(UnavailableError):
                return bool(call(service.url, path, body, idempotency_key=str(self.batch_count)))
            self.retry_count += 1
            return False

        wait_until(try_post, "a service to accept a batch", 600)

    def build_reference_model(self) -> LiquidClassifier:
        return train_reference_model(range(self.batch_count))

    def request_predictions(self, replica: ServiceProcess) -> None:
        while not self.stop_event.wait(0.05):
            self.prediction_count += 1
            try:
                replica.post_and_parse("/predict", {"X": PROBE_ROWS})
            except AssertionError, httpx.TransportError:
                self.failed_prediction_count += 1


class EventLoadGenerator(LoadGenerator):
    """Writes events to two partitions, one batch for each second of event time.

    Only labels that differ from `DEFAULT_LABEL` are sent, to a second topic: some ahead of their events, and the rest
    `LABEL_DELAY_BATCHES` batches later.
    """

    DEFAULT_LABEL = "ant"
    LABEL_DELAY_BATCHES = 500
    LABEL_AFTER_SECONDS = 600

    def __init__(self, broker: KafkaBroker, seed: int) -> None:
        super().__init__([], seed)
        self._broker = broker
        self._start_time = round(time.time()) - 3 * 86_400

    def send_batches(self) -> None:
        timeouts = {"delivery_timeout_ms": 600_000, "max_block_ms": 600_000}
        with closing(self._broker.cluster.create_producer(**timeouts)) as producer:

            def send_batch(topic: str, batch_index: int | None, seconds: int) -> None:
                values = [] if batch_index is None else self._create_values(topic, batch_index)
                timestamp_ms = 1000 * (self._start_time + seconds)
                body = json.dumps(values).encode()
                producer.send(topic, body, partition=seconds % 2, timestamp_ms=timestamp_ms).get(600)

            while not self.stop_event.wait(0.02):
                batch_index = self.batch_count
                delayed_index = batch_index - self.LABEL_DELAY_BATCHES
                if batch_index % 5 == 0:
                    send_batch(LABEL_TOPIC, batch_index, batch_index - 1)
                send_batch(EVENT_TOPIC, batch_index, batch_index)
                if delayed_index >= 0 and delayed_index % 5:
                    send_batch(LABEL_TOPIC, delayed_index, batch_index)
                self.batch_count += 1
            for batch_index in range(max(self.batch_count - self.LABEL_DELAY_BATCHES, 0), self.batch_count):
                send_batch(LABEL_TOPIC, batch_index, self.batch_count)
            for _ in range(10):  # empty records advance the watermark until every row is mature
                send_batch(LABEL_TOPIC, None, self.batch_count + 2 * self.LABEL_AFTER_SECONDS)

    def _create_values(self, topic: str, batch_index: int) -> list[dict[str, Any]]:
        X, y = generate_batch(batch_index)
        # The ids are long so that the pending rows span several sealed segments.
        ids = [f"{batch_index}-{row}".zfill(250) for row in range(len(y))]
        if topic == EVENT_TOPIC:
            return [x | {"id": row_id} for row_id, x in zip(ids, X, strict=True)]
        return [
            {"id": row_id, "kind": label} for row_id, label in zip(ids, y, strict=True) if label != self.DEFAULT_LABEL
        ]

    def build_reference_model(self) -> LiquidClassifier:
        return train_reference_model_on_events(generate_labelled_rows(range(self.batch_count)))


class FaultInjector:
    """Stops and restarts trainers and brokers. `takeover_seconds` holds the duration of each failover."""

    def __init__(self, trainers: list[ServiceProcess], brokers: list[KafkaBroker], seed: int) -> None:
        self._trainers = trainers
        self._brokers = brokers
        self._rng = random.Random(seed)
        self.takeover_seconds: list[float] = []

    def wait_for_active_trainer(self) -> ServiceProcess:
        """Wait until a trainer is learning rows, and return it."""

        def find_active_trainer() -> ServiceProcess | None:
            for trainer in self._trainers:
                before = trainer.get_status()
                time.sleep(0.3)
                if before["role"] == "trainer" and trainer.get_status()["rows_learned"] > before["rows_learned"]:
                    return trainer
            return None

        return wait_until(find_active_trainer, "a trainer to learn", 300)

    def kill_trainer(self) -> None:
        """Send SIGKILL at a random moment and, with probability 0.2, again during the recovery."""
        trainer = self.wait_for_active_trainer()
        time.sleep(self._rng.uniform(0, 0.5))
        trainer.kill()
        if self._rng.random() < 0.2:
            trainer.spawn_process().wait_until(lambda: "Serving on" in trainer.log, "the trainer to start")
            time.sleep(self._rng.uniform(0, 1))
            trainer.kill()
        trainer.start()

    def restart_broker(self) -> None:
        """Stop the leader of a partition that is in use. In a cluster, learning must continue without it."""
        self.wait_for_active_trainer()
        topic = self._rng.choice([EVENT_TOPIC, f"{EVENT_TOPIC}-snapshots"])
        with self._brokers[0].open_admin_client() as admin:
            (metadata,) = admin.describe_topics([topic])
        leader = self._brokers[metadata["partitions"][0]["leader_id"] - 1]
        is_cluster = len(self._brokers) > 1
        stop_leader = self._rng.choice([leader.kill] if is_cluster else [leader.kill, leader.stop])
        stop_leader()
        time.sleep(self._rng.uniform(0, 10))
        if is_cluster:
            self.wait_for_active_trainer()
        leader.start()

    def force_failover(self) -> None:
        """Kill or pause the trainer, and restore it only after the standby has taken over."""
        active = self.wait_for_active_trainer()
        (standby,) = (trainer for trainer in self._trainers if trainer is not active)
        standby.wait_for_status(role="standby")
        interrupt, restore = self._rng.choice([(active.kill, active.start), (active.pause, active.resume)])
        interrupt()
        start_time = time.monotonic()
        standby.wait_for_status(role="trainer")
        self.takeover_seconds.append(time.monotonic() - start_time)
        restore()
        active.wait_for_status(role="standby")


def run_chaos_test(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        brokers: list[KafkaBroker] = []
        settings: dict[str, Any] = {"snapshot_seconds": 0.2}
        if not args.embedded:
            brokers = stack.enter_context(run_kafka_cluster(args.brokers, directory))
            settings |= {"kafka": ",".join(broker.address for broker in brokers), "topic": EVENT_TOPIC}
        if args.two_topics:
            settings |= {
                "label_topic": LABEL_TOPIC,
                "id_field": "id",
                "label_field": "kind",
                "default_label": EventLoadGenerator.DEFAULT_LABEL,
                "label_after": EventLoadGenerator.LABEL_AFTER_SECONDS,
            }
            for topic in EVENT_TOPIC, LABEL_TOPIC:
                brokers[0].create_topic(topic, partitions=2)

        def start_service(name: str, role: str) -> ServiceProcess:
            process = ServiceProcess(directory / name, port=find_free_port(), role=role, **settings)
            stack.callback(process.kill)
            return process.start()

        trainers = [start_service("first", "trainer")]
        replicas = []
        if brokers:
            trainers.append(start_service("second", "trainer"))
            replicas.append(start_service("replica", "replica"))
        services = trainers + replicas
        load = EventLoadGenerator(brokers[0], args.seed) if args.two_topics else LoadGenerator(services, args.seed)

        injector = FaultInjector(trainers, brokers, args.seed)
        faults: list[Callable[[], None]] = [injector.kill_trainer] * args.kills
        if brokers:
            faults += [injector.restart_broker] * args.broker_restarts
            faults += [injector.force_failover] * args.failovers
        random.Random(args.seed).shuffle(faults)

        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(load.send_batches)]
            futures += [pool.submit(load.request_predictions, replica) for replica in replicas]
            try:
                for number, inject_fault in enumerate(faults, 1):
                    inject_fault()
                    progress = f"{number}/{len(faults)} {inject_fault.__name__}"
                    print(f"{progress}, {load.batch_count} batches accepted", flush=True)
                injector.wait_for_active_trainer()
            finally:
                load.stop_event.set()
            for future in futures:
                future.result()

        reference = load.build_reference_model()
        for service in services:
            assert_serves_model(service, reference)
        status = trainers[0].get_status()

    print(f"{reference.rows_learned} rows accepted and {status['rows_learned']} learned; predictions are identical.")
    print(f"{load.retry_count} requests were retried, and {status['retries']} of them had already reached the log.")
    durations = injector.takeover_seconds
    if durations:
        print(f"Takeover took {statistics.median(durations):.1f} s, and {max(durations):.1f} s at most.")
    if replicas:
        print(f"The replica failed {load.failed_prediction_count} of {load.prediction_count} predictions.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedded", action="store_true", help="one trainer on the embedded log, and only kills")
    parser.add_argument(
        "--two-topics", action="store_true", help="events and labels on two topics, with a default label"
    )
    for flag, default in {"brokers": 1, "kills": 100, "broker-restarts": 10, "failovers": 10, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    run_chaos_test(parser.parse_args())


if __name__ == "__main__":
    main()
