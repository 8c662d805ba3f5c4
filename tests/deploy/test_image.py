"""Static checks of the Dockerfile. scripts/test-image builds and runs it."""

import pytest

from tests.deploy.deployment_files import IMAGE_ENVIRONMENT
from tests.processes import REPOSITORY_ROOT, require_program, run_command


def test_hadolint_reports_no_warnings():
    assert run_command(require_program("hadolint"), REPOSITORY_ROOT / "Dockerfile") == ""


def test_default_image_settings_require_a_token(load_settings):
    with pytest.raises(ValueError, match="LIQUID_TEACH_TOKEN"):
        load_settings(IMAGE_ENVIRONMENT)
