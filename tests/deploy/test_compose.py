import re
from pathlib import Path

import pytest

from tests.deploy.deployment_files import IMAGE_ENVIRONMENT, load_compose_config
from tests.processes import REPOSITORY_ROOT, run_command


@pytest.fixture(scope="module")
def services():
    return load_compose_config()["services"]


def test_ports_are_on_loopback(services):
    ports = {
        int(port["published"]): port["host_ip"] for service in services.values() for port in service.get("ports", [])
    }
    assert ports == dict.fromkeys([9092, 8000, 8001, 9090, 3000], "127.0.0.1")


def test_secrets_come_only_from_files(services):
    names = [name for service in services.values() for name in service.get("environment", {})]
    assert all(name.endswith("__FILE") for name in names if re.search("PASSWORD|TOKEN", name))
    assert "GF_SECURITY_ADMIN_PASSWORD__FILE" in services["grafana"]["environment"]


def test_mounted_files_exist(services):
    binds = [
        volume for service in services.values() for volume in service.get("volumes", []) if volume["type"] == "bind"
    ]
    assert binds
    assert all(Path(volume["source"]).exists() and volume["read_only"] for volume in binds)


@pytest.mark.parametrize("role", ["trainer", "replica"])
def test_settings_load(services, load_settings, role):
    settings = load_settings(IMAGE_ENVIRONMENT | services[role]["environment"])
    assert (settings.role, settings.is_anonymous_allowed) == (role, False)
    assert f"//{settings.kafka}," in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert services[role]["ports"][0]["target"] == settings.port


def test_secrets_are_random_and_generated_once(tmp_path):
    def generate_secrets(directory):
        for name in ("service", "prometheus", "grafana"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        run_command("sh", REPOSITORY_ROOT / "deploy/make-secrets.sh", directory)
        return {str(path.relative_to(directory)): path.read_text() for path in directory.glob("*/*")}

    first = generate_secrets(tmp_path / "a")
    repeated = generate_secrets(tmp_path / "a")
    other = generate_secrets(tmp_path / "b")
    assert first == repeated
    assert len({*first.values(), *other.values()}) == 6
    assert all(re.fullmatch("[0-9a-f]{48}", secret) for secret in first.values())
    assert first["prometheus/liquid_predict_token"] == first["service/liquid_predict_token"]
