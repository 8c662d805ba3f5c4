import json
import re
import runpy

import yaml

from tests.processes import REPOSITORY_ROOT, require_program, run_command

RULES_FILE = REPOSITORY_ROOT / "deploy/prometheus/rules.yml"
CASES_FILE = REPOSITORY_ROOT / "tests/deploy/alert_cases.yml"
ALERTS = [rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"] if "alert" in rule]


def test_prometheus_accepts_its_configuration_and_rules():
    promtool = require_program("promtool")
    run_command(promtool, "check", "config", "--syntax-only", REPOSITORY_ROOT / "deploy/prometheus/prometheus.yml")
    run_command(promtool, "check", "rules", "--lint-fatal", RULES_FILE)


def test_alert_rules_pass_their_promtool_cases():
    assert "SUCCESS" in run_command(require_program("promtool"), "test", "rules", CASES_FILE)


def test_every_alert_has_a_case_an_action_and_a_row_in_the_docs():
    names = {alert["alert"] for alert in ALERTS}
    assert set(re.findall(r'alertname="(\w+)"', CASES_FILE.read_text())) == names
    assert set(re.findall(r"`(Liquid\w+)`", (REPOSITORY_ROOT / "docs/metrics.md").read_text())) == names
    assert all(alert["annotations"]["action"] and alert["labels"]["severity"] for alert in ALERTS)


def test_dashboard_json_matches_the_build_script():
    build = runpy.run_path(str(REPOSITORY_ROOT / "deploy/grafana/build.py"))
    assert json.loads(build["OUTPUT_PATH"].read_text()) == json.loads(build["render_dashboard"]()), (
        "run deploy/grafana/build.py"
    )
