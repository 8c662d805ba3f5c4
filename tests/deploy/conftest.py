import os

import pytest

from liquid_service.settings import Settings


@pytest.fixture
def load_settings(monkeypatch, tmp_path):
    """A function that loads `Settings` from a container's environment. Every LIQUID_* variable must be a setting."""

    def load_from_environment(variables):
        known_names = {f"LIQUID_{name.upper()}" for name in [*Settings.model_fields, "secrets_dir"]}
        service_variables = {name: value for name, value in variables.items() if name.startswith("LIQUID_")}
        assert set(service_variables) <= known_names
        for name in ("teach", "predict"):
            (tmp_path / f"liquid_{name}_token").write_text(name)
        if "LIQUID_SECRETS_DIR" in service_variables:
            service_variables["LIQUID_SECRETS_DIR"] = str(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", service_variables)
            return Settings.from_sources()

    return load_from_environment
