import subprocess
from pathlib import Path

import pytest

from tests.processes import REPOSITORY_ROOT, require_program, run_command
from tests.service.harness import run_http_server
from tests.service.messages.confluent_registry import ConfluentRegistry
from tests.service.messages.producers import JavaProducers


@pytest.fixture(scope="session")
def java_producers():
    require_program("mvn")
    class_path = run_command(REPOSITORY_ROOT / "scripts" / "kafka", "fetch-connect").strip()
    options = [
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-cp",
        class_path,
    ]
    command = [require_program("java"), *options, Path(__file__).with_name("Producers.java")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield JavaProducers(process)


@pytest.fixture(scope="module")
def confluent_registry():
    registry = ConfluentRegistry()
    with run_http_server(registry.create_handler_class()) as registry.url:
        yield registry
