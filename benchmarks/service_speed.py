"""The service's speed against baselines, through a real broker and real HTTP. Requires Java, Maven and wrk.

python -m benchmarks.service_speed --mnist DIR [arrow json events http inference latency follow memory]
"""

import argparse
import functools
import http.client
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import fastavro
import numpy as np
import psutil
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from kafka import KafkaConsumer, TopicPartition
from river import forest
from sklearn.neural_network import MLPClassifier

from benchmarks import baselines
from benchmarks.timing import BenchmarkResult
from liquid_service.client import KafkaSender, encode_arrow, encode_json
from liquid_service.settings import KafkaSettings
from liquid_stream import LiquidClassifier, warm_up
from liquid_stream.datasets import load_stream, split_mnist
from tests.processes import find_free_port, run_command, run_in_background, wait_until_ready
from tests.service.harness import KafkaBroker, SchemaRegistryProcess, ServiceProcess, ServiceTestClient

DEFAULT_CASES = ("arrow", "json", "events", "http", "inference", "latency")
JSON_HEADERS = {"Content-Type": "application/json"}


class ServiceBenchmarks:
    """Holds a broker and Split MNIST. Each method `benchmark_<case>` returns that case's rows of the results table."""

    def __init__(self, directory: Path, broker: KafkaBroker, mnist_directory: Path) -> None:
        self._directory = directory
        self._broker = broker
        self._mnist_directory = mnist_directory
        scenario = split_mnist(mnist_directory)
        self._batches = list(scenario.batches(128))
        self._test = scenario.mixed_test(0)

    @functools.cached_property
    def _arrow_messages(self) -> list[bytes]:
        return [encode_arrow(X, y) for X, y in self._batches]

    def _create_topic(self, bodies: Iterable[bytes]) -> str:
        """Send `bodies` to a new topic, and return its name."""
        topic = f"speed-{uuid.uuid4().hex[:8]}"
        with KafkaSender(KafkaSettings(kafka=self._broker.address, topic=topic)) as sender:
            for body in bodies:
                sender.send(body)
        return topic

    @contextmanager
    def _run_service(self, topic: str, role: str = "trainer", **settings: Any) -> Iterator[ServiceProcess]:
        settings |= {"role": role, "kafka": self._broker.address, "topic": topic}
        service = ServiceProcess(self._directory / f"{topic}-{role}", **settings)
        try:
            yield service.start()
        finally:
            service.kill()

    def _compute_accuracy(self, predict: Callable[[Any], Sequence[Any]], row_count: int = 10_000) -> float:
        """Return the accuracy on the first `row_count` of the shuffled test rows of all contexts."""
        X = self._test.X[:row_count]
        y = np.asarray(self._test.y[:row_count])
        predictions = np.concatenate([predict(X[start : start + 1000]) for start in range(0, row_count, 1000)])
        return float(np.mean(predictions == y))

    def _compute_served_accuracy(self, service: ServiceTestClient) -> float:
        return self._compute_accuracy(lambda X: service.post_and_parse("/predict", encode_arrow(X))["predictions"])

    def _time_consumer_loop(
        self, topic: str, message_count: int, learn: Callable[[Any], None], decode: Callable[[bytes], Any] = json.loads
    ) -> float:
        """Return the seconds that a plain consumer loop takes, measured from its first message."""
        with closing(KafkaConsumer(bootstrap_servers=self._broker.address, auto_offset_reset="earliest")) as consumer:
            consumer.assign([TopicPartition(topic, 0)])
            start_time = 0.0
            for index, message in zip(range(message_count), consumer, strict=False):
                if index == 0:
                    start_time = time.perf_counter()
                learn(decode(message.value))
            return time.perf_counter() - start_time

    def benchmark_arrow(self, pass_count: int = 10) -> list[BenchmarkResult]:
        """Learn Split MNIST `pass_count` times, so that the run spans several snapshots."""
        warm_up()
        model = LiquidClassifier(seed=0)
        row_count = pass_count * sum(len(y) for _, y in self._batches)
        start_time = time.perf_counter()
        for X, y in self._batches * pass_count:
            model.learn_many(X, y)
        baseline_rate = row_count / (time.perf_counter() - start_time)
        with self._run_service(self._create_topic(self._arrow_messages * pass_count)) as service:
            rate = _measure_training_throughput(service, row_count)
            accuracy = self._compute_served_accuracy(service)
        baseline_accuracy = self._compute_accuracy(model.predict_many)
        title = f"Kafka to learned, Arrow 128 x 784, {row_count:,} rows"
        return [
            BenchmarkResult(title, "our learn_many", "rows/s", baseline_rate, rate, 0.7, baseline_accuracy, accuracy)
        ]

    def benchmark_json(self) -> list[BenchmarkResult]:
        batches = self._batches[::2]
        row_count = sum(len(y) for _, y in batches)
        topic = self._create_topic(encode_json(X, y) for X, y in batches)
        net = MLPClassifier((512, 64), random_state=0)

        def learn_message(message: dict[str, Any]) -> None:
            X = np.array([list(row.values()) for row in message["X"]], np.float32)
            net.partial_fit(X / 255, message["y"], classes=range(10))

        baseline_rate = row_count / self._time_consumer_loop(topic, len(batches), learn_message)
        with self._run_service(topic) as service:
            rate = _measure_training_throughput(service, row_count)
            accuracy = self._compute_served_accuracy(service)
        baseline_accuracy = self._compute_accuracy(lambda X: net.predict(X.to_numpy() / 255))
        title = "Kafka to learned, JSON 128 x 784"
        return [
            BenchmarkResult(title, "loop + scikit-learn", "rows/s", baseline_rate, rate, 3, baseline_accuracy, accuracy)
        ]

    def benchmark_events(self) -> list[BenchmarkResult]:
        """Predict, then learn, ten passes over River's Agrawal stream with one row per record, in JSON and in Avro."""
        events = [
            x | {"label": label}
            for X, y in load_stream("agrawal").batches(1000)
            for x, label in zip(X.to_dict("records"), np.asarray(y).tolist(), strict=True)
        ] * 10
        avro_types = {float: "double", int: "long", bool: "boolean", str: "string"}
        fields = [{"name": name, "type": avro_types[type(value)]} for name, value in events[0].items()]
        schema = {"type": "record", "name": "Event", "fields": fields}
        parsed_schema = fastavro.parse_schema(schema)
        registry = SchemaRegistryProcess(self._directory)
        try:
            client = SchemaRegistryClient({"url": registry.start().url})
            schema_id = client.register_schema("e", Schema(json.dumps(schema), "AVRO"))

            def encode_avro(event: dict[str, Any]) -> bytes:
                buffer = io.BytesIO()
                fastavro.schemaless_writer(buffer, parsed_schema, event)
                return schema_id.to_bytes(5) + buffer.getvalue()

            def decode_avro(value: bytes) -> Any:
                return fastavro.schemaless_reader(io.BytesIO(value[5:]), parsed_schema)

            return [
                self._time_events("JSON", events, lambda event: json.dumps(event).encode(), json.loads, registry.url),
                self._time_events("Avro", events, encode_avro, decode_avro, registry.url),
            ]
        finally:
            registry.kill()

    def _time_events(
        self,
        format_name: str,
        events: list[dict[str, Any]],
        encode: Callable[[dict[str, Any]], bytes],
        decode: Callable[[bytes], Any],
        registry_url: str,
    ) -> BenchmarkResult:
        topic = f"events-{format_name}"
        self._broker.create_topic(topic)
        self._broker.produce_records((topic, encode(event)) for event in events)
        baseline_model = forest.ARFClassifier(seed=0)
        is_correct = []

        def learn_event(event: dict[str, Any]) -> None:
            label = event.pop("label")
            is_correct.append(baseline_model.predict_one(event) == label)
            baseline_model.learn_one(event, label)

        baseline_rate = len(events) / self._time_consumer_loop(topic, len(events), learn_event, decode)
        with self._run_service(topic, label_field="label", schema_registry_url=registry_url) as service:
            rate = _measure_training_throughput(service, len(events))
            metrics = service.get_metrics()
        correct_count = sum(value for name, value in metrics.items() if name.startswith("liquid_correct_rows_total"))
        return BenchmarkResult(
            f"Kafka to learned, one event a record, {format_name}",
            "loop + River's forest",
            "rows/s",
            baseline_rate,
            rate,
            target_ratio=3,
            baseline_accuracy=float(np.mean(is_correct)),
            accuracy=correct_count / len(events),
        )

    def benchmark_http(self) -> list[BenchmarkResult]:
        """Measure the throughput of /predict with sixteen connections."""
        port = find_free_port()
        baseline = _create_local_client(port)
        script = Path(__file__).with_name("fastapi_baseline.py")
        with (
            self._run_service(self._create_topic(self._arrow_messages)) as service,
            run_in_background(sys.executable, str(script), str(port), str(self._mnist_directory)) as process,
        ):
            wait_until_ready(process, f"{baseline.url}/docs")
            return self._compare_servers(
                baseline,
                service,
                path="/predict",
                encode_request=encode_json,
                get_predictions=lambda response: response["predictions"],
                title="HTTP predict",
                baseline_name="FastAPI + scikit-learn",
                target_ratio=2,
            )

    def benchmark_inference(self) -> list[BenchmarkResult]:
        """Measure the throughput of the Open Inference Protocol with sixteen connections."""
        port = find_free_port()
        baseline = _create_local_client(port)
        directory = self._directory / "mlserver"
        directory.mkdir()
        X_batches, y_batches = zip(*self._batches[::5], strict=True)
        np.savez(directory / "rows.npz", np.concatenate(X_batches), np.concatenate(y_batches))
        python = baselines.ensure_virtualenv(*baselines.MLSERVER_REQUIREMENTS).absolute()
        command = [python, Path(__file__).with_name("mlserver_baseline.py"), directory, str(port)]

        def encode_request(X: Any) -> bytes:
            tensor = {"name": "p", "shape": X.shape, "datatype": "FP32", "data": np.ravel(X).astype(float).tolist()}
            return json.dumps({"inputs": [tensor]}).encode()

        with (
            self._run_service(self._create_topic(self._arrow_messages), name="liquid") as service,
            run_in_background(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        ):
            wait_until_ready(process, f"{baseline.url}/v2/models/liquid/ready")
            return self._compare_servers(
                baseline,
                service,
                path="/v2/models/liquid/infer",
                encode_request=encode_request,
                get_predictions=lambda response: response["outputs"][0]["data"],
                title="Open Inference",
                baseline_name="MLServer",
                target_ratio=3,
            )

    def _compare_servers(
        self,
        baseline: ServiceTestClient,
        service: ServiceTestClient,
        *,
        path: str,
        encode_request: Callable[[Any], bytes],
        get_predictions: Callable[[Any], Sequence[Any]],
        title: str,
        baseline_name: str,
        target_ratio: float,
    ) -> list[BenchmarkResult]:
        """Wait until `service` is idle, then measure both servers on requests of 1 row and of 128 rows."""

        def predict_rows(client: ServiceTestClient, X: Any) -> Sequence[Any]:
            return get_predictions(client.post_and_parse(path, encode_request(X), headers=JSON_HEADERS))

        service.wait_for_status(lag=0)
        service.wait_for_snapshot()
        baseline_accuracy = self._compute_accuracy(functools.partial(predict_rows, baseline), 1000)
        accuracy = self._compute_accuracy(functools.partial(predict_rows, service), 1000)
        results = []
        for row_count in 1, 128:
            body = encode_request(self._test.X[:row_count])
            result = BenchmarkResult(
                f"{title}, JSON {row_count} x 784",
                baseline_name,
                "requests/s",
                baseline_value=self._measure_request_rate(baseline.url + path, body),
                measured_value=self._measure_request_rate(service.url + path, body),
                target_ratio=target_ratio,
                baseline_accuracy=baseline_accuracy,
                accuracy=accuracy,
            )
            results.append(result)
        return results

    def _measure_request_rate(self, url: str, body: bytes) -> float:
        """Return the requests per second that wrk achieves when it posts `body` to `url`."""
        script = self._directory / "post.lua"
        script.write_bytes(
            b'wrk.method = "POST"; wrk.headers["Content-Type"] = "application/json"; wrk.body = [==[%b]==]' % body
        )
        report = run_command(
            "wrk", "--threads=1", "--connections=16", "--duration=3s", "--timeout=10s", "-s", script, url
        )
        if "Non-2xx" in report:
            raise RuntimeError(report)
        time.sleep(0.5)  # the server is still processing the requests that were in flight when wrk exited
        return float(re.findall(r"Requests/sec:\s*([\d.]+)", report)[0])

    def benchmark_latency(self) -> list[BenchmarkResult]:
        """Measure the p99 latency of a one-row request every 2 ms, while a backlog is learned and afterwards."""
        body = encode_json(self._test.X[:1])
        json_messages = [encode_json(X, y) for X, y in self._batches[::8]]
        results = []
        for format_name, backlog in {"Arrow": self._arrow_messages * 10, "JSON": json_messages * 15}.items():
            with self._run_service(self._create_topic(backlog)) as service:
                _wait_for_first_batch(service)
                busy_latencies = []
                while True:
                    latencies = _measure_latencies(service.url, body, 100)
                    if not service.get_status()["lag"]:
                        break
                    busy_latencies += latencies
                service.wait_for_snapshot()
                time.sleep(0.5)
                idle_latencies = _measure_latencies(service.url, body, len(busy_latencies))
                accuracy = self._compute_served_accuracy(service)
            result = BenchmarkResult(
                f"HTTP predict p99, learning {format_name} at full rate",
                "our p99 when idle",
                "ms",
                baseline_value=1000 * float(np.quantile(idle_latencies, 0.99)),
                measured_value=1000 * float(np.quantile(busy_latencies, 0.99)),
                target_ratio=3,
                baseline_accuracy=accuracy,
                accuracy=accuracy,
                lower_is_better=True,
            )
            results.append(result)
        return results

    def benchmark_follow(self) -> list[BenchmarkResult]:
        """Measure the longest delay from accepting a batch to serving it on a busy replica, with a full-size model."""
        topic = self._create_topic(self._arrow_messages)
        delays = []
        with self._run_service(topic) as trainer, self._run_service(topic, "replica") as replica:
            row_count = trainer.wait_for_status(lag=0)["rows_learned"]
            replica.wait_for_status(rows_learned=row_count)
            predict_body = encode_json(self._test.X[:1])
            for learn_body in self._arrow_messages[-8:]:
                row_count += trainer.post_and_parse("/learn", learn_body)["rows"]
                start_time = time.perf_counter()
                while replica.get_status()["rows_learned"] < row_count:
                    _measure_latencies(replica.url, predict_body, 20)
                delays.append(time.perf_counter() - start_time)
            result = BenchmarkResult(
                "A replica serves a new batch, at worst",
                "the limit",
                "s",
                baseline_value=5,
                measured_value=max(delays),
                target_ratio=1,
                baseline_accuracy=self._compute_served_accuracy(trainer),
                accuracy=self._compute_served_accuracy(replica),
                lower_is_better=True,
            )
        return [result]

    def benchmark_memory(self, pass_count: int = 170) -> list[BenchmarkResult]:
        """Compare the median resident memory in the last fifth of ten million rows with that in the second fifth."""
        resident_mib = []
        with self._run_service(self._create_topic(self._arrow_messages * pass_count)) as service:
            while service.get_status()["lag"]:
                resident_mib.append(psutil.Process(service.process.pid).memory_info().rss / 2**20)
                time.sleep(0.2)
            row_count = service.get_status()["rows_learned"]
            accuracy = self._compute_served_accuracy(service)
        medians = [float(np.median(samples)) for samples in np.array_split(resident_mib, 5)]
        result = BenchmarkResult(
            f"Memory over {row_count:,} rows",
            "early in the run",
            "MiB",
            baseline_value=medians[1],
            measured_value=medians[-1],
            target_ratio=1.1,
            baseline_accuracy=accuracy,
            accuracy=accuracy,
            lower_is_better=True,
        )
        return [result]


def _create_local_client(port: int) -> ServiceTestClient:
    client = ServiceTestClient()
    client.url = f"http://127.0.0.1:{port}"
    return client


def _wait_for_first_batch(service: ServiceTestClient) -> int:
    """Return the first non-zero `rows_learned` that the service reports."""
    return service.wait_until(lambda: service.get_status()["rows_learned"], "the first batch")


def _measure_training_throughput(service: ServiceTestClient, row_count: int) -> float:
    """Return the rows per second between the first status that shows progress and the one that shows `row_count`."""
    initial_row_count = _wait_for_first_batch(service)
    start_time = time.perf_counter()
    service.wait_for_status(rows_learned=row_count, timeout_seconds=600)
    return (row_count - initial_row_count) / (time.perf_counter() - start_time)


def _measure_latencies(url: str, body: bytes, request_count: int) -> list[float]:
    """Post `body` to /predict on one connection, with a pause of 2 ms, and return each latency in seconds."""
    latencies = []
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.connect()
        for _ in range(request_count):
            time.sleep(0.002)
            start_time = time.perf_counter()
            connection.request("POST", "/predict", body)
            response = connection.getresponse()
            if response.status != 200 or not response.read():
                raise RuntimeError(f"/predict returned HTTP {response.status}, expected 200 with a body")
            latencies.append(time.perf_counter() - start_time)
    return latencies


def run_service_benchmarks(mnist_directory: Path, cases: Iterable[str] = DEFAULT_CASES) -> Iterator[BenchmarkResult]:
    """Start a broker, and yield the results of `cases` as they are measured."""
    with tempfile.TemporaryDirectory() as directory:
        broker = KafkaBroker(Path(directory) / "kafka")
        try:
            benchmarks = ServiceBenchmarks(Path(directory), broker.start(), mnist_directory)
            for case in cases:
                yield from getattr(benchmarks, f"benchmark_{case}")()
        finally:
            broker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mnist", type=Path, required=True, metavar="DIR")
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    args = parser.parse_args()
    for result in run_service_benchmarks(args.mnist, args.cases):
        print(result, flush=True)


if __name__ == "__main__":
    main()
