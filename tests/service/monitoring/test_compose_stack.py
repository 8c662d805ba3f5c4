"""Run the commands and settings of the compose stack without containers, against a real Kafka and Prometheus."""

import json
import math
import re
import shutil
import sys
import time
from contextlib import ExitStack

import pytest
import yaml

from tests.deploy.deployment_files import load_compose_config
from tests.processes import (
    HTTP_CLIENT,
    REPOSITORY_ROOT,
    find_free_port,
    require_program,
    run_command,
    run_in_background,
    wait_until,
    wait_until_ready,
)
from tests.service.drifting_stream import PROBE_ROWS, generate_batch
from tests.service.harness import ForkedServiceProcess
from tests.service.keyed.tenants import generate_drifting_batches, learn_batches

DASHBOARD = json.loads((REPOSITORY_ROOT / "deploy/grafana/dashboards/liquid-stream.json").read_text())
PANEL_QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
ANNOTATION_QUERIES = {annotation["name"]: annotation["expr"] for annotation in DASHBOARD["annotations"]["list"]}
QUERIES = PANEL_QUERIES | ANNOTATION_QUERIES
DASHBOARD_VARIABLES = {"$job": "liquid-stream", "$rival": "liquid-rival", "$__rate_interval": "30s", "$__range": "10m"}
RIVAL_ONLY_METRICS_PATTERN = "auc|base_rate|precision_r|recall_r|label_delay|maturity_|labelled_"
"""The metrics that require two classes or late labels, which only the rival model has."""
KEY_METRICS_PATTERN = r"liquid_(drifting_)?key"


def get_address(service):
    return service.url.removeprefix("http://")


class ComposeStack:
    """A trainer, a replica and Prometheus, and a second model for the dashboard's variable `rival`.

    The job `liquid-keyed` is a service with a model per key.

    Instant queries are evaluated at `query_time`, or at the current time while it is None.
    """

    def __init__(self, exit_stack, directory, broker):
        self.compose_services = load_compose_config()["services"]
        self.exit_stack = exit_stack
        self.directory = directory
        self.broker = broker
        self.start_time = time.time()
        self.query_time = None
        self.prometheus_address = f"127.0.0.1:{find_free_port()}"
        for name in "service", "prometheus", "grafana":
            (directory / name).mkdir()
        run_command("sh", REPOSITORY_ROOT / "deploy/make-secrets.sh", directory)
        self.trainer = self.start_service("trainer")
        self.replica = self.start_service("replica")
        self.rival = ForkedServiceProcess(directory / "rival")
        exit_stack.callback(self.rival.kill)
        self.rival.start()
        self.keyed = ForkedServiceProcess(directory / "keyed", key_field="tenant", shared_model=True)
        exit_stack.callback(self.keyed.kill)
        self.keyed.start()
        self.start_prometheus()

    def start_service(self, name):
        environment = self.compose_services[name]["environment"]
        settings = {variable.removeprefix("LIQUID_").lower(): value for variable, value in environment.items()}
        overrides = {"kafka": self.broker.address, "secrets_dir": self.directory / "service"}
        process = ForkedServiceProcess(self.directory / name, **settings | overrides)
        self.exit_stack.callback(process.kill)
        process.token = (self.directory / "service/liquid_predict_token").read_text()
        return process.start()

    def start_producer(self, name, *options):
        command = [*self.compose_services[name]["command"], "--kafka", self.broker.address, *options]
        return self.exit_stack.enter_context(run_in_background(sys.executable, "-m", "liquid_service", *command))

    def start_prometheus(self):
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(self.build_prometheus_config()))
        shutil.copy(REPOSITORY_ROOT / "deploy/prometheus/rules.yml", self.directory)
        command = [
            require_program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=warn",
            f"--web.listen-address={self.prometheus_address}",
        ]
        process = self.exit_stack.enter_context(run_in_background(*command, cwd=self.directory))
        wait_until_ready(process, f"http://{self.prometheus_address}/-/ready")
        wait_until(lambda: self.query_values("count(liquid_log_up)") == [4], "the first scrapes")

    def build_prometheus_config(self):
        """Adapt the deployed configuration to the local addresses and paths, with shorter intervals."""
        config = yaml.safe_load((REPOSITORY_ROOT / "deploy/prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        [job] = config["scrape_configs"]
        local_addresses = {"trainer:8000": get_address(self.trainer), "replica:8000": get_address(self.replica)}
        static_config = job["static_configs"][0]
        static_config["targets"] = [local_addresses[target] for target in static_config["targets"]]
        token_path = job["authorization"]["credentials_file"]
        job["authorization"]["credentials_file"] = token_path.replace("/secrets", str(self.directory / "prometheus"))
        for name, service in ("liquid-rival", self.rival), ("liquid-keyed", self.keyed):
            config["scrape_configs"].append({"job_name": name, "static_configs": [{"targets": [get_address(service)]}]})
        return config

    def run_query(self, endpoint, query, **parameters):
        for variable, value in DASHBOARD_VARIABLES.items():
            query = query.replace(variable, value)
        url = f"http://{self.prometheus_address}/api/v1/{endpoint}"
        response = HTTP_CLIENT.post(url, data={"query": query, **parameters}).json()
        assert response["status"] == "success", response
        return response["data"]["result"]

    def run_instant_query(self, query):
        return self.run_query("query", query, time=self.query_time or time.time())

    def query_values(self, query):
        """Return the value of each series."""
        return [float(series["value"][1]) for series in self.run_instant_query(query)]

    def query_labels(self, query):
        """Return the labels of each series."""
        return [series["metric"] for series in self.run_instant_query(query)]

    def pin_query_time(self, row_count):
        """Set `query_time` to a time at which all targets were up, and both nodes had learned `row_count` rows.

        A scrape that times out hides its target's series until the next one, so a current result may be incomplete.
        """
        rows_query = 'min(liquid_model_rows{job="liquid-stream"}) and count(liquid_log_up) == 4'

        def try_current_time():
            self.query_time = None
            candidate_time = time.time()
            wait_until(lambda: self.query_values("min(timestamp(up))") > [candidate_time], "the scrapes in progress")
            self.query_time = candidate_time
            return self.query_values(rows_query) == [row_count]

        wait_until(try_current_time, f"a scrape of {row_count} rows from both nodes")

    def query_range(self, query):
        """Return the labels of each series, with its finite values since the stack started."""
        result = self.run_query("query_range", query, start=self.start_time, end=time.time(), step=1)
        return [
            (series["metric"], [float(value) for _, value in series["values"] if math.isfinite(float(value))])
            for series in result
        ]


@pytest.fixture(scope="module")
def stack(broker, tmp_path_factory):
    """The stack after its stream has passed through all five rotations and returned to the first, at a higher rate."""
    with ExitStack() as exit_stack:
        stack = ComposeStack(exit_stack, tmp_path_factory.mktemp("stack"), broker)
        stack.start_producer("questions", "--rate=200")
        producer = stack.start_producer("producer", "--rate=900", "--rows=8400")
        broker.create_topic("digits")
        broker.produce_messages("digits", [b"not JSON"])
        for batch_index in range(10):
            X, y = generate_batch(batch_index)
            ids = list(range(16 * batch_index, 16 * (batch_index + 1)))
            stack.rival.post_and_parse("/predict", {"X": X, "ids": ids})
            stack.rival.post_and_parse("/label", {"ids": ids, "y": y})
        stack.rival.wait_for_status(rows_learned=160)
        stack.rival.post_and_parse("/predict", {"X": PROBE_ROWS[:2] * 50})
        learn_batches(stack.keyed, generate_drifting_batches())
        while producer.poll() is None:
            stack.replica.post_and_parse("/predict", {"X": PROBE_ROWS * 50})
            time.sleep(0.2)
        assert producer.returncode == 0
        stack.pin_query_time(row_count=8400)
        yield stack


@pytest.mark.parametrize("query_name", QUERIES)
def test_dashboard_query_returns_data(stack, query_name):
    query = QUERIES[query_name]
    if re.search(RIVAL_ONLY_METRICS_PATTERN, query):
        query = query.replace("$job", "$rival")
    if re.search(KEY_METRICS_PATTERN, query):
        query = query.replace("$job", "liquid-keyed")
    wait_until(lambda: any(values for _, values in stack.query_range(query)), "a finite value", timeout_seconds=60)


def test_comparison_panel_shows_both_models(stack):
    jobs = {labels["job"] for labels in stack.query_labels(QUERIES["Skill by model A"])}
    assert jobs == {"liquid-stream", "liquid-rival"}


def test_graph_frames_have_an_id_without_a_trainer(stack):
    for frame in "nodes", "edges":
        (labels,) = stack.query_labels(QUERIES[f"Delegation of votes {frame}"].replace("$job", "nonexistent"))
        assert labels["id"]


def test_overview_panels_match_the_trainer_without_double_counting(stack):
    status = stack.trainer.get_status()
    assert stack.query_values(QUERIES["Accuracy A"]) == [status["accuracy"]]
    assert [int(labels["voter"]) for labels in stack.query_labels(QUERIES["Students A"])] == status["students"]
    assert stack.query_values(QUERIES["Trainers A"]) == [1]
    assert stack.query_values(QUERIES["Lag A"]) == [0]
    assert sum(stack.query_values(QUERIES["Weights A"])) == 2 * 8
    assert stack.query_values('sum(liquid_learned_rows_total{job="liquid-stream"})') == [8400]


def test_timeline_shows_every_voter_that_was_a_student(stack):
    timeline = stack.query_range(QUERIES["Students and experts A"])
    students = {int(labels["voter"]) for labels, states in timeline if max(states) >= 2}
    voters = stack.trainer.get("/live.json").json()["voters"]
    assert students == {index for index, voter in enumerate(voters) if voter["rows"]}
    assert len(students) >= 5


def test_graph_frames_have_the_fields_that_grafana_requires(stack):
    nodes = stack.query_labels(QUERIES["Delegation of learning nodes"])
    edges = stack.query_labels(QUERIES["Delegation of learning edges"])
    voters = [str(index) for index in range(8)]
    [student] = map(str, stack.trainer.get_status()["students"])
    assert {node["id"]: node["mainstat"] for node in nodes} == dict.fromkeys(voters, "0") | {student: "8"}
    expected_edges = {(voter, student) for voter in voters if voter != student}
    assert {(edge["source"], edge["target"]) for edge in edges} == expected_edges
    assert len({edge["id"] for edge in edges}) == 7


def test_drift_and_malformed_message_fire_their_alerts(stack):
    def get_firing_alerts():
        # The replica's PROBE_ROWS lack the model's columns, so the column alerts fire if the stack runs long enough.
        query = 'ALERTS{alertstate="firing", alertname!~"LiquidColumn.*"}'
        return {labels["alertname"] for labels, _ in stack.query_range(query)}

    wait_until(lambda: len(get_firing_alerts()) >= 2, "two alerts")
    assert get_firing_alerts() == {"LiquidDrift", "LiquidRejects"}


@pytest.mark.parametrize("role", ["trainer", "replica"])
def test_metrics_pass_promtool_check(stack, role):
    metrics_text = getattr(stack, role).get("/metrics").raise_for_status().text
    assert "liquid_guru_rows_total" in metrics_text
    assert run_command(require_program("promtool"), "check", "metrics", input=metrics_text) == ""
