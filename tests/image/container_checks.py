"""The built image against a real broker and Prometheus. scripts/test-image runs this file; scripts/test does not."""

import json
import os
import re
import shlex
import subprocess
from contextlib import closing

import httpx
import pytest

from liquid_stream._jit.targets import CPU_LEVELS, get_target_environment
from tests.image.engines import select_engine
from tests.processes import (
    find_free_port,
    require_program,
    run_command,
    run_in_background,
    wait_until,
    wait_until_ready,
)
from tests.service.harness import KafkaBroker, ManagedProcess, ServiceTestClient, run_server

TOKEN = "image-test-token"


class Container(ManagedProcess, ServiceTestClient):
    """A container that runs the image's default entry point and command, and listens on loopback."""

    token = TOKEN

    def __init__(self, engine, directory, **settings):
        super().__init__(directory / "container.log")
        self.engine = engine
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        settings |= {"host": "127.0.0.1", "port": self.port, "predict_token": TOKEN}
        self.environment = {f"LIQUID_{name.upper()}": value for name, value in settings.items()}

    def start(self):
        config = self.engine.get_config()
        self.spawn_command(self.engine.get_run_command([*config["Entrypoint"], *config["Cmd"]], self.environment))
        self.wait_until(lambda: self.get("/readyz").status_code == 200, "/readyz")

    def stop(self):
        self.engine.terminate_container(self.process)
        return self.process.wait(60)

    def run_command(self, *command):
        """Run a command in another container with the same volume and environment."""
        return subprocess.run(self.engine.get_run_command(command, self.environment), capture_output=True, text=True)


@pytest.fixture(scope="module")
def engine():
    with closing(select_engine()) as engine:
        engine.build_image()
        yield engine


@pytest.fixture
def broker(tmp_path):
    with run_server(KafkaBroker(tmp_path / "kafka")) as broker:
        yield broker


@pytest.fixture
def container(engine, broker, tmp_path):
    container = Container(engine, tmp_path, kafka=broker.address, topic="stream")
    yield container
    if container.process and container.process.poll() is None:
        container.stop()


def scrape_with_prometheus(container, directory, query):
    """Return the value of `query` from a new Prometheus server that scrapes the container."""
    job = {
        "job_name": "liquid-stream",
        "scrape_interval": "1s",
        "authorization": {"credentials": TOKEN},
        "static_configs": [{"targets": [f"127.0.0.1:{container.port}"]}],
    }
    (directory / "prometheus.json").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{find_free_port()}"
    options = ["--config.file=prometheus.json", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with run_in_background(require_program("prometheus"), *options, "--log.level=error", cwd=directory) as server:
        wait_until_ready(server, f"http://{address}/-/ready")

        def run_query():
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            return response.json()["data"]["result"]

        return float(wait_until(run_query, query)[0]["value"][1])


def test_container_learns_every_row_once_across_a_restart(container, broker, tmp_path):
    produce_command = ["liquid-stream", "produce", *shlex.split(os.environ["IMAGE_TEST_STREAM"]), "--batch-size=32"]
    container.start()
    health_check = container.engine.get_config()["Healthcheck"]["Test"][1:]
    assert container.run_command(*health_check).returncode == 0
    assert container.run_command("id", "-u").stdout == "10001\n"

    options = f"--kafka={broker.address}", "--topic=stream", "--rate=2000"
    with run_in_background(*produce_command, *options, stdout=subprocess.PIPE, text=True) as producer:
        container.wait_until(lambda: container.get_status()["rows_learned"], "the first rows")
        assert container.stop() == 0
        assert container.run_command(*health_check).returncode == 1
        output = producer.communicate()[0]
    row_count = int(re.search(r"Sent ([\d,]+) rows", output)[1].replace(",", ""))

    container.start()
    restored_count = int(re.search(r"Training from (\d+) rows", container.log)[1])
    assert 0 < restored_count < row_count
    status = container.wait_for_status(rows_learned=row_count, lag=0, rejected=0)
    assert status["scores"]["skill"] > 0, "the predictions are no better than the base rates"
    assert scrape_with_prometheus(container, tmp_path, "liquid_model_rows") == row_count
    assert container.get_metrics()["liquid_learned_rows_total"] == row_count - restored_count
    assert container.stop() == 0

    assert "Compiling" not in container.log_file.read_text()
    volume_files = container.run_command("find", "/data", "-type", "f").stdout
    assert "/data/state/snapshots/" in volume_files
    assert ".kernel" not in volume_files
    print(f"\nLearned {row_count:,} rows, {restored_count:,} of them before the restart. Scores: {status['scores']}")


def test_container_refuses_to_listen_on_all_addresses_without_a_token(engine):
    result = subprocess.run(engine.get_run_command(["liquid-stream", "serve"], {}), capture_output=True, text=True)
    assert result.returncode == 1
    assert "LIQUID_TEACH_TOKEN" in result.stderr


def test_demo_runs_in_the_container(engine):
    assert "digits 0 to 9" in run_command(*engine.get_run_command(["liquid-stream", "demo", "--rate=1e6"], {}))


@pytest.mark.parametrize("level", list(CPU_LEVELS)[1:])
def test_image_compiles_no_kernel_at_a_lower_cpu_level(engine, level):
    code = "import liquid_stream, liquid_stream._jit.targets as t; liquid_stream.warm_up(); print(t.CPU_LEVEL)"
    environment = get_target_environment(level) | {"NUMBA_CACHE_DIR": "/data/kernels"}
    assert run_command(*engine.get_run_command(["python", "-c", code], environment)) == f"{level}\n"
    assert not run_command(*engine.get_run_command(["find", "/data", "-name", "*.kernel"], {}))
