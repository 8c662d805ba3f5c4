"""`pip install` of the wheel and of a git URL, each used outside the checkout."""

import json
import os
import subprocess
import tomllib

import pytest

from liquid_stream._jit.targets import CPU_LEVEL
from tests.processes import (
    REPOSITORY_ROOT,
    find_free_port,
    require_program,
    run_command,
    run_in_background,
    wait_until_ready,
)
from tests.service.drifting_stream import PROBE_ROWS, encode_batch
from tests.service.harness import ServiceTestClient
from tests.streams import generate_blobs

UV = REPOSITORY_ROOT / "scripts" / "uv"


class Installation:
    """A new virtual environment. uv installs the dependencies from its cache, and pip installs the project."""

    def __init__(self, directory, python_version, requirement, **environment):
        self.directory = directory
        self.scripts = directory / "venv" / "bin"
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
        run_command(UV, "venv", "--seed", "--python", python_version, directory / "venv")
        constraints = "--constraints", REPOSITORY_ROOT / "constraints.txt"
        requirements = "--requirements", REPOSITORY_ROOT / "pyproject.toml"
        run_command(UV, "pip", "install", "--python", directory / "venv", *constraints, *requirements)
        self.run_script("pip", "install", requirement)

    def run_script(self, name, *arguments, **environment):
        return run_command(self.scripts / name, *arguments, cwd=self.directory, env=self.environment | environment)


@pytest.fixture(scope="module")
def wheel_installation(tmp_path_factory):
    """The wheel is built for this machine's CPU level alone. scripts/test-image checks every level."""
    directory = tmp_path_factory.mktemp("wheel")
    # The other cores are busy with tests, and each compiler process would compile numba's own functions again.
    environment = os.environ | {"WHEEL_DIRECTORY": str(directory), "CPU_LEVELS": CPU_LEVEL, "LOKY_MAX_CPU_COUNT": "1"}
    subprocess.run([REPOSITORY_ROOT / "scripts" / "build-wheel", "3.15"], env=environment, check=True)
    (wheel,) = directory.glob("*.whl")
    return Installation(directory, "3.15", wheel, NUMBA_CACHE_DIR=str(directory / "cache"))


@pytest.fixture(scope="module")
def git_installation(tmp_path_factory):
    require_program("git")
    return Installation(tmp_path_factory.mktemp("git"), "3.14", f"git+{REPOSITORY_ROOT.as_uri()}")


@pytest.fixture(params=["wheel_installation", "git_installation"])
def installation(request):
    return request.getfixturevalue(request.param)


def test_evaluate_runs(installation):
    X, y = generate_blobs([0, 1, 2], 2000)
    X.assign(label=y).to_csv(installation.directory / "blobs.csv", index=False)
    arguments = "evaluate", "blobs.csv", "--label=label", "--forest-rows=200", "--json"
    output = installation.run_script("liquid-stream", *arguments)
    assert json.loads(output)["models"][0]["accuracy"] > 0.95


def test_serve_predicts_correctly_and_the_wheel_compiles_no_kernel(installation):
    """The service calls `warm_up`, which loads every kernel."""
    port = find_free_port()
    client = ServiceTestClient()
    client.url = f"http://127.0.0.1:{port}"
    command = installation.scripts / "liquid-stream", "serve", f"--port={port}"
    with run_in_background(*command, cwd=installation.directory, env=installation.environment) as server:
        wait_until_ready(server, f"{client.url}/readyz")
        for batch_index in range(40):
            client.post_and_parse("/learn", encode_batch(batch_index))
        client.wait_for_status(rows_learned=640)
        assert client.post_and_parse("/predict", {"X": PROBE_ROWS})["predictions"] == ["ant", "bee", "cow", "dog"]
        assert "function poll" in client.get("/").text
    assert server.returncode == 0
    assert not list(installation.directory.glob("cache/*.kernel"))


def test_version_matches_pyproject_and_changelog(wheel_installation):
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert wheel_installation.run_script("liquid-stream", "--version") == f"liquid-stream {version}\n"
    assert f"\n## {version}\n" in (REPOSITORY_ROOT / "CHANGELOG.md").read_text()
