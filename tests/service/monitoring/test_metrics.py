import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from liquid_service.join.health import ClassDelay, LabelHealth
from liquid_service.monitoring import Monitor, NodeStatus
from liquid_service.monitoring.key_overview import KeyOverview
from liquid_service.monitoring.reports import PredictionReport, StepReport
from liquid_stream import KBAT, LiquidClassifier, Rows, StudentExpert
from tests.processes import REPOSITORY_ROOT, require_program, run_command
from tests.service.drifting_stream import PROBE_ROWS, generate_batch


class MonitoredModel:
    """A real model, and a monitor that receives the same reports as from a trainer."""

    def __init__(self, **model_options):
        self.model = LiquidClassifier(seed=0, **model_options)
        self.node_status = NodeStatus("trainer", lag={0: 3}, snapshot_time=1.0)
        self.registry = CollectorRegistry()
        self.monitor = Monitor(self.registry, lambda: replace(self.node_status, model=self.model.frozen()))

    def learn_rows(self, X, y, **report_options):
        verdict = self.model.predict_learn_many(X, y)
        self.monitor.record_report(StepReport.from_step(self.model, y, verdict, 0.001, **report_options))

    def predict_rows(self, X):
        self.monitor.record_report(PredictionReport(self.model.explain_many(X), Rows.from_input(X)))
        self.update_sample()

    def update_sample(self):
        """Do what the monitor's thread does periodically."""
        self.monitor._input_sampler.update_sample(self.model)

    def get_shifts(self):
        return [str(shift) for shift in self.monitor.compare_inputs(self.model).shifts]

    def learn_batches(self, batch_indices):
        for batch_index in batch_indices:
            self.learn_rows(*generate_batch(batch_index))
        return self

    def get_series(self, metric_name, *key_labels, **label_filter):
        """Return the samples that match `label_filter`, keyed by their values of `key_labels` joined with "/"."""
        return {
            "/".join(sample.labels[label] for label in key_labels): sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.name == metric_name and label_filter.items() <= sample.labels.items()
        }

    def get_metrics_text(self):
        body, _ = self.monitor.render_metrics("")
        return body.decode()

    def get_live_data(self):
        return json.loads(self.monitor.render_live_data())


def test_accuracy_is_measured_before_learning():
    monitored = MonitoredModel()
    assert monitored.get_series("liquid_accuracy_ratio") == {}
    is_correct = []
    for X, y in map(generate_batch, range(30)):
        predictions = monitored.model.explain_many(X).predictions
        monitored.learn_rows(X, y)
        is_correct += [label == prediction for label, prediction in zip(y, predictions, strict=True)]
    assert not all(is_correct)
    assert monitored.get_series("liquid_accuracy_ratio") == {"": sum(is_correct) / len(is_correct)}
    assert sum(monitored.get_series("liquid_correct_rows_total", "class").values()) == sum(is_correct)


def test_late_label_scores_the_served_prediction():
    monitored = MonitoredModel()
    monitored.learn_rows(PROBE_ROWS, ["ant", "bee", "cow", "dog"], served_predictions=["ant", "ant", None, "dog"])
    assert monitored.monitor.get_recent_scores()["accuracy"] == 0.5


def test_observed_rows_are_scored_and_not_learned():
    monitored = MonitoredModel().learn_batches(range(5))
    X, y = generate_batch(5)
    verdict = monitored.model.explain_many(X)
    monitored.monitor.record_report(StepReport.from_step(monitored.model, y, verdict, 0.001, observe=True))
    assert monitored.get_series("liquid_learned_rows_total") == {"": 80}
    assert sum(monitored.get_series("liquid_scored_rows_total", "class").values()) == 96


def test_student_active_only_between_two_scrapes_is_counted():
    monitored = MonitoredModel().learn_batches(range(20))
    initial_students = monitored.get_series("liquid_guru", "voter", role="student")
    monitored.learn_batches(range(20, 60))
    assert monitored.get_series("liquid_guru", "voter", role="student") == initial_students
    assert monitored.get_series("liquid_guru_rows_total", "voter", role="student")["1"] == pytest.approx(320, abs=32)
    assert monitored.get_series("liquid_drifts_total", "kind") == {"new": 1, "recalled": 1}


def test_every_drift_in_a_large_batch_is_counted_once():
    monitored = MonitoredModel().learn_batches(range(20))
    for start in 20, 100:
        batches = [generate_batch(batch_index, row_count=32) for batch_index in range(start, start + 80)]
        monitored.learn_rows([row for X, _ in batches for row in X], [label for _, y in batches for label in y])
    assert sum(monitored.model.drift_counts.values()) > 4
    assert monitored.get_series("liquid_drifts_total", "kind") == monitored.model.drift_counts
    assert monitored.get_series("liquid_guru_rows_total", "voter", role="student")["1"] > 0


@pytest.mark.parametrize("mechanism", [None, KBAT(window=3), StudentExpert(window=3)], ids=str)
def test_delegation_metrics_match_the_current_graph(mechanism):
    monitored = MonitoredModel(mechanism=mechanism)
    student_graphs = set()
    for batch_index in range(45):
        model = monitored.learn_batches([batch_index]).model
        for role, delegates in ("student", model.student_delegations), ("expert", model.delegations):
            expected_edges = {f"{voter}/{delegate}" for voter, delegate in enumerate(delegates) if voter != delegate}
            assert set(monitored.get_series("liquid_delegation", "voter", "delegate", role=role)) == expected_edges
            assert sum(monitored.get_series("liquid_guru_weight", "voter", role=role).values()) == 8
        student_graphs.add(model.student_delegations)
    assert len(student_graphs) > 1
    assert len(monitored.get_live_data()["voters"]) == 8


def test_trainer_gauges_disappear_when_the_node_becomes_a_standby():
    monitored = MonitoredModel().learn_batches(range(10))
    gauge_names = ["liquid_guru", "liquid_accuracy_ratio", "liquid_lag_messages", "liquid_delegation"]
    assert all(monitored.get_series(name) for name in gauge_names)
    monitored.node_status = NodeStatus("standby", staleness_seconds=2.0)
    assert not any(monitored.get_series(name) for name in gauge_names)
    assert monitored.get_series("liquid_role", "role") == {"trainer": 0, "standby": 1, "replica": 0}


def test_rejection_counter_starts_at_zero():
    monitored = MonitoredModel()
    assert monitored.get_series("liquid_rejected_total", source="log", reason="limit") == {"": 0}
    monitored.monitor.record_rejection("limit")
    monitored.monitor.record_rejection("unauthorized", "http")
    assert monitored.get_series("liquid_rejected_total", source="log", reason="limit") == {"": 1}
    assert monitored.get_live_data()["rejected"] == 1


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.text(st.characters() | st.sampled_from('"\\\n{}\ud800'), max_size=80), max_size=8))
def test_arbitrary_labels_produce_valid_metrics_and_json(strings):
    monitored = MonitoredModel()
    labels = [*map("<{}>".format, strings), 1, "1", 2.5, "x" * 70, "x" * 80]
    monitored.learn_rows([{"a": float(index)} for index in range(len(labels))], labels)
    metrics_text = monitored.get_metrics_text()
    assert run_command(require_program("promtool"), "check", "metrics", input=metrics_text) == ""
    series_ids = [line.rpartition(" ")[0] for line in metrics_text.split("\n") if line.startswith("liquid_scored")]
    assert len(series_ids) == len(set(series_ids))
    assert sum(monitored.get_series("liquid_scored_rows_total", "class").values()) == len(labels)
    assert monitored.get_live_data()["rows_learned"] == len(labels)


def test_docs_list_exactly_the_exported_metrics_and_rules_use_no_others():
    monitored = MonitoredModel().learn_batches(range(20))
    for X, y in map(generate_batch, range(20, 30)):
        monitored.learn_rows(X, [{"cow": "bee", "dog": "ant"}[label] for label in y])
    label_health = LabelHealth(1, 1, 1, [ClassDelay("ant", 1, 1, 1)])
    monitored.node_status = replace(monitored.node_status, staleness_seconds=0.0, label_health=label_health)
    monitor = monitored.monitor
    monitor.record_request("/predict", 200, 0.001)
    monitored.predict_rows([{"a": 0}, {"a": 4}] * 50)

    metrics_text = monitored.get_metrics_text()
    key_overview = KeyOverview(1, 1, True, 1, 1, {"own": 1}, {"a": 1}, {"a": 1}, {"a": 1})
    monitored.node_status = replace(monitored.node_status, get_key_overview=lambda: key_overview)
    metrics_text += monitored.get_metrics_text()
    documented_names = re.findall(r"`(liquid_\w+)`", (REPOSITORY_ROOT / "docs/metrics.md").read_text())
    assert set(documented_names) == set(re.findall(r"^# TYPE (liquid_\w+)", metrics_text, re.M))
    names_in_rules = re.findall(r"(?<!:)liquid_\w+", (REPOSITORY_ROOT / "deploy/prometheus/rules.yml").read_text())
    assert set(names_in_rules) <= set(re.findall(r"^liquid_\w+", metrics_text, re.M))


def generate_orders(row_count, seed, shops=("north", "south", "east")):
    rng = np.random.default_rng(seed)
    X = [{"amount": rng.normal(), "shop": str(rng.choice(shops))} for _ in range(row_count)]
    return X, [row["amount"] > 0 for row in X]


def test_rows_predicted_before_the_model_knew_their_columns_are_not_shifted():
    monitored = MonitoredModel()
    monitored.predict_rows(generate_orders(100, seed=0)[0])
    assert monitored.monitor.compare_inputs(monitored.model) == (0, [])

    X, y = generate_orders(40, seed=1, shops=["north"])
    monitored.learn_rows([{"shop": row["shop"]} for row in X], y)
    monitored.update_sample()
    monitored.learn_rows(*generate_orders(1000, seed=2))
    assert monitored.monitor.compare_inputs(monitored.model) == (100, [])


def test_missing_column_is_reported_from_64_rows_until_it_returns():
    monitored = MonitoredModel()
    monitored.learn_rows(*generate_orders(500, seed=0))
    monitored.predict_rows([{"amount": row["amount"]} for row in generate_orders(63, seed=1)[0]])
    assert monitored.monitor.compare_inputs(monitored.model) == (63, [])
    monitored.predict_rows([{"amount": 0.0}])
    assert monitored.get_shifts() == ["shop: more often missing"]
    assert monitored.get_series("liquid_column_shift", "column", "how")["shop/more often missing"] > 0.5
    for seed in 2, 3:
        monitored.predict_rows(generate_orders(300, seed)[0])
    assert monitored.get_shifts() == []


def test_column_shift_series_are_bounded_and_include_the_missing_column():
    X = np.random.default_rng(0).normal(size=(300, 60))
    monitored = MonitoredModel()
    monitored.learn_rows([dict(enumerate(row)) for row in X], (X[:, 0] > 0).tolist())
    monitored.predict_rows([dict(enumerate(row)) for row in X[:, :-1] + 1000])
    series = monitored.get_series("liquid_column_shift", "column", "how")
    assert len(series) == 20
    assert series["59/more often missing"] == min(series.values())


def test_estimates_use_the_threshold_and_the_positive_class_of_the_realised_scores():
    monitored = MonitoredModel(threshold=0.3).learn_batches(range(10))
    realised = monitored.monitor.get_recent_scores()
    monitored.predict_rows([{"ant": PROBE_ROWS[0], "bee": PROBE_ROWS[1]}[realised["positive"]]] * 100)
    estimates = monitored.monitor.compute_estimates(monitored.model)
    assert (estimates["positive"], estimates["threshold"]) == (realised["positive"], 0.3)
    assert estimates["base_rate"] > 0.9
