"""The job on a real broker and a Spark cluster with two executor processes."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyspark
import pytest

from liquid_service.log.kafka.topics import parse_dead_letter
from liquid_service.published.directory import ModelDirectory
from tests.processes import REPOSITORY_ROOT
from tests.service.harness import ManagedProcess
from tests.service.spark.simulation import FIELDS, ServicePerKey, get_probabilities
from tests.service.tenant_events import (
    TENANTS,
    export_models,
    generate_events,
    read_published_models,
    run_library_loop,
    split_event,
)

TIMEOUT_SECONDS = 900
LABEL_DELAY_EVENTS = 10
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
"""They shorten the startup of each JVM, including the launcher."""
SPARK_DEFAULTS = f"""
spark.executor.memory 512m
spark.driver.memory 512m
spark.sql.codegen.wholeStage false
spark.locality.wait 0
spark.network.timeout {TIMEOUT_SECONDS}s
spark.worker.timeout {TIMEOUT_SECONDS}
spark.python.authenticate.socketTimeout {TIMEOUT_SECONDS}s
spark.task.maxFailures 20
"""


class SparkJob(ManagedProcess):
    """`scripts/spark start`. Its process is the driver's JVM."""

    def __init__(self, directory, **flags):
        super().__init__(directory / "job.log")
        self._flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        # The cluster's workers write to SPARK_HOME/work, which must not be in the installed package.
        self._spark_home = directory / "spark"
        (self._spark_home / "conf").mkdir(parents=True)
        (self._spark_home / "conf" / "spark-defaults.conf").write_text(SPARK_DEFAULTS)
        for name in "bin", "jars":
            (self._spark_home / name).symlink_to(Path(pyspark.__file__).parent / name)
        self._temp_directory = directory / "temp"
        self._temp_directory.mkdir()

    def spawn_process(self, master, *flags):
        self.spawn_command(
            [REPOSITORY_ROOT / "scripts" / "spark", "start", *self._flags, *flags],
            SPARK_HOME=str(self._spark_home),
            SPARK_MASTER=master,
            SPARK_STATE_PARTITIONS="2",
            PYSPARK_PYTHON=sys.executable,
            JAVA_TOOL_OPTIONS=f"{JAVA_OPTIONS} -Djava.io.tmpdir={self._temp_directory}",
        )

    def list_executors(self):
        executors = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if any(argument.endswith("CoarseGrainedExecutorBackend") for argument in child.cmdline()):
                    executors.append(child)
        return executors

    def kill(self):
        """Kill the driver, and then the processes that it started."""
        if self.process and self.process.poll() is None:
            self.pause()
            descendants = psutil.Process(self.process.pid).children(recursive=True)
            super().kill()
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture
def job(broker, topic, tmp_path):
    fields = FIELDS | {"id_field": "id", "label_topic": f"{topic}-labels"}
    directories = {"checkpoint_dir": tmp_path / "checkpoint", "publish_to": tmp_path / "models"}
    job = SparkJob(tmp_path, kafka=broker.address, topic=topic, trigger_seconds=1, **fields, **directories)
    yield job
    job.kill()


def delay_labels(events):
    """Return the values of the records. Half of the tenants send each label some events after its row."""
    values_by_time = {}
    for index, event in enumerate(events):
        if event["tenant"] in TENANTS[:2]:
            values_by_time[index] = {"id": index} | event
        else:
            values_by_time[index], values_by_time[index + LABEL_DELAY_EVENTS + 0.5] = split_event(event, index)
    return [value for _, value in sorted(values_by_time.items())]


def test_models_equal_the_library_after_an_executor_and_the_driver_are_killed(broker, topic, job, tmp_path):
    events = generate_events(1200, labelled_fraction=1)
    values = delay_labels(events)
    timestamp = int(time.time())  # recent, so that the broker retains the records
    service = ServicePerKey(tmp_path, TENANTS)
    broker.create_topic(topic, partitions=2)
    for suffix in "labels", "predictions", "dead-letters":
        broker.create_topic(f"{topic}-{suffix}")
    directory = ModelDirectory(str(tmp_path / "models"))
    directory.create_root()

    def produce_values(part):
        broker.produce_records((topic, value, timestamp, None, TENANTS.index(value["tenant"]) % 2) for value in part)
        service.send_records([("events", value, 0) for value in part])

    label_without_key = b'{"id": 0, "label": "low-0"}'
    broker.produce_records([(topic, b"{not json"), (f"{topic}-labels", label_without_key)])
    produce_values(values[:600])
    job.spawn_process("local-cluster[2,1,512]")
    job.wait_until((tmp_path / "checkpoint" / "commits" / "0").exists, "the first micro-batch", TIMEOUT_SECONDS)
    job.wait_until(lambda: len(job.list_executors()) == 2, "two executors", TIMEOUT_SECONDS)

    # An executor with a Python process has run tasks.
    max(job.list_executors(), key=lambda executor: len(executor.children(recursive=True))).kill()
    produce_values(values[600:1200])
    expected_versions = service.list_versions()
    job.wait_until(lambda: directory.list_versions() == expected_versions, "the published models", TIMEOUT_SECONDS)

    job.kill()
    # The driver may have been killed before or after its last commit. The restart always has to repeat a micro-batch.
    last_batch_id = max(int(path.name) for path in (tmp_path / "checkpoint" / "offsets").glob("[0-9]*"))
    for path in (tmp_path / "checkpoint" / "commits").iterdir():
        if path.name.lstrip(".").partition(".")[0] == str(last_batch_id):
            path.unlink()
    produce_values(values[1200:])
    job.spawn_process("local[1]", "--available-now")
    assert job.process.wait(TIMEOUT_SECONDS) == 0, job.log[-5000:]

    expected_model, _ = run_library_loop(events)
    assert read_published_models(directory) == export_models(expected_model)
    expected_probabilities = service.get_probabilities_by_id()
    predictions = [json.loads(message.value) for message in broker.consume_messages(f"{topic}-predictions")]
    assert {prediction["id"] for prediction in predictions} == expected_probabilities.keys()
    for prediction in predictions:  # a repeated prediction must also be equal
        assert get_probabilities(prediction) == expected_probabilities[prediction["id"]]
    dead_letters = {parse_dead_letter(message) for message in broker.consume_messages(f"{topic}-dead-letters")}
    assert sorted((*dead_letter[:4], dead_letter.value) for dead_letter in dead_letters) == [
        (topic, 0, 0, "malformed", b"{not json"),
        (f"{topic}-labels", 0, 0, "invalid", label_without_key),
    ]
