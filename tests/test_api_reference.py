"""docs/api.md matches the public docstrings."""

import runpy

from tests.processes import REPOSITORY_ROOT


def test_api_reference_is_current():
    generator = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "generate-api-reference"))
    committed = (REPOSITORY_ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert committed == generator["build_reference"](), "docs/api.md is stale; run scripts/generate-api-reference"
