"""Generate dashboards/liquid-stream.json with Grafana's Foundation SDK: `python deploy/grafana/build.py`."""

from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, nodegraph, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as dashboard_models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

OUTPUT_PATH = Path(__file__).parent / "dashboards" / "liquid-stream.json"
DATA_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def select_series(metric: str, *matchers: str, **labels: str) -> str:
    """Return the PromQL selector of `liquid_<metric>` for the dashboard's job."""
    equality_matchers = [f'{label}="{value}"' for label, value in {"job": "$job", **labels}.items()]
    return "liquid_" + metric + "{" + ", ".join([*equality_matchers, *matchers]) + "}"


def sum_rate(metric: str, *matchers: str, by: str = "", **labels: str) -> str:
    """Return the rate of a counter, summed over all processes."""
    return f"sum by ({by}) (rate({select_series(metric, *matchers, **labels)}[$__rate_interval]))"


def select_gauge(metric: str, by: str = "", **labels: str) -> str:
    """Return the maximum of a trainer gauge. Two processes can report it during a failover, so it is never summed."""
    return f"max by ({by}) ({select_series(metric, **labels)})"


def select_quantile(quantile: float, metric: str, *matchers: str, by: str = "") -> str:
    bucket_rates = sum_rate(f"{metric}_bucket", *matchers, by=f"le, {by}" if by else "le")
    return f"histogram_quantile({quantile}, {bucket_rates})"


def copy_label(expression: str, source: str, target: str, prefix: str = "") -> str:
    return f'label_replace({expression}, "{target}", "{prefix}$1", "{source}", "(.*)")'


def add_fallback_series(expression: str, **labels: str) -> str:
    """Fall back to one series with `labels` if `expression` is empty, because a node graph requires an `id` field."""
    fallback = "vector(0)"
    for label, value in labels.items():
        fallback = f'label_replace({fallback}, "{label}", "{value}", "", "")'
    return f"{expression} or on () {fallback}"


def select_both_models(metric: str) -> dict[str, str]:
    """Return the legend and the expression of a gauge for the jobs `$job` and `$rival`."""
    return {"{{job}}": f'max by (job) (liquid_{metric}{{job=~"$job|$rival"}})'}


def select_estimate(score: str) -> str:
    """Return the mean of the processes' estimates of `score`, weighted by the rows in their windows."""
    estimates = select_series(f"estimated_{score}_ratio")
    row_counts = select_series("estimated_rows")
    return f"sum({estimates} * {row_counts}) / sum({row_counts} and {estimates})"


SCORED_RATE = sum_rate("scored_rows_total")
SCORED_RATE_BY_CLASS = sum_rate("scored_rows_total", 'class!="(other)"', by="class")
ACCURACY = f"{sum_rate('correct_rows_total')} / ({SCORED_RATE} > 0)"
TOTAL_LAG = f"sum({select_gauge('lag_messages', by='partition')})"
STUDENT_RATE = sum_rate("guru_rows_total", role="student", by="voter")
EXPERT_RATE = sum_rate("guru_rows_total", role="expert", by="voter")
MIN_EXPERT_RATE = f"0.4 * scalar(avg({EXPERT_RATE}))"
EXPERT_DESCRIPTION = "An expert has over 40% of an equal share of the predictions: over 5% with 8 voters."


def create_thresholds(base_color: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    thresholds = [dashboard_models.Threshold(value, color) for value, color in [(None, base_color), *steps]]
    return dashboard.ThresholdsConfig().mode(dashboard_models.ThresholdsMode.ABSOLUTE).steps(thresholds)


def configure_panel(panel: Any, title: str, description: str, width: int, height: int = 8) -> Any:
    return panel.title(title).description(description).datasource(DATA_SOURCE).span(width).height(height)


def create_query(expression: str, legend: str = "", ref_id: str = "A") -> Dataquery:
    return Dataquery().datasource(DATA_SOURCE).expr(expression).legend_format(legend).ref_id(ref_id).range()


def create_time_series(
    title: str, description: str, width: int, unit: str, expressions_by_legend: dict[str, str]
) -> timeseries.Panel:
    targets = [
        create_query(expression, legend, ref_id)
        for ref_id, (legend, expression) in zip("ABCD", expressions_by_legend.items(), strict=False)
    ]
    panel = (
        configure_panel(timeseries.Panel(), title, description, width)
        .targets(targets)
        .unit(unit)
        .legend(common.VizLegendOptions().show_legend(True).placement(common_models.LegendPlacement.BOTTOM))
        .fill_opacity(8)
        .tooltip(common.VizTooltipOptions().mode(common_models.TooltipDisplayMode.MULTI))
    )
    return panel.min(0).max(1) if unit == "percentunit" else panel


def create_estimate_panel(title: str, score: str) -> timeseries.Panel:
    description = "Estimated from the probabilities of unlabelled rows. The estimate cannot see concept drift."
    expressions = {"estimated": select_estimate(score), "realised": select_gauge(f"{score}_ratio")}
    return create_time_series(f"{title}, estimated and realised", description, 8, "percentunit", expressions)


def create_stat(
    title: str, description: str, expression: str, unit: str, thresholds: dashboard.ThresholdsConfig
) -> stat.Panel:
    return (
        configure_panel(stat.Panel(), title, description, 3, 4)
        .with_target(create_query(expression).instant())
        .unit(unit)
        .thresholds(thresholds)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def create_voter_list(title: str, description: str, expression: str, color: str) -> stat.Panel:
    """Create a stat panel that shows the `voter` label of each series instead of its value."""
    return (
        create_stat(title, description, expression, "none", create_thresholds(color))
        .text_mode(common_models.BigValueTextMode.NAME)
        .targets([create_query(expression, "{{voter}}").instant()])
        .no_value("none")
    )


def create_role_timeline() -> statetimeline.Panel:
    states = [("inactive", "transparent"), ("expert", "blue"), ("student", "orange"), ("student and expert", "purple")]
    value_mappings = {
        str(index): dashboard_models.ValueMappingResult(text, color, index=index)
        for index, (text, color) in enumerate(states)
    }
    state_index = f"2 * ({STUDENT_RATE} > bool 0) + ({EXPERT_RATE} > bool {MIN_EXPERT_RATE})"
    description = f"Computed from counters, so it includes a role held only between two scrapes. {EXPERT_DESCRIPTION}"
    return (
        configure_panel(statetimeline.Panel(), "Students and experts", description, 24)
        .with_target(create_query(state_index, "voter {{voter}}"))
        .mappings([dashboard_models.ValueMap(options=value_mappings)])
        # With the default color scheme, thresholds, a state timeline ignores the mappings.
        .color_scheme(dashboard.FieldColor().mode(dashboard_models.FieldColorModeId.PALETTE_CLASSIC))
        .show_value(common_models.VisibilityMode.NEVER)
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(True))
    )


def create_delegation_graph(title: str, role: str) -> nodegraph.Panel:
    # A node graph looks up its fields by name, and a table's fields are named after labels.
    # So count_values converts the weight into the label `mainstat`.
    weights = f"round({select_gauge('guru_weight', role=role, by='voter')}, 0.01)"
    titled_weights = copy_label(copy_label(weights, "voter", "id"), "voter", "title", "voter ")
    nodes = f'count_values by (id, title) ("mainstat", {titled_weights})'
    delegations = select_gauge("delegation", role=role, by="voter, delegate")
    endpoints = copy_label(copy_label(delegations, "voter", "source"), "delegate", "target")
    edges = f'label_join({endpoints}, "id", " to ", "voter", "delegate")'
    expressions_by_frame = {
        "nodes": add_fallback_series(nodes, id="0", title="no trainer"),
        "edges": add_fallback_series(edges, id="none", source="0", target="0"),
    }
    targets = [
        create_query(expression, ref_id=frame).instant().format(PromQueryFormat.TABLE)
        for frame, expression in expressions_by_frame.items()
    ]
    description = "An arrow points from a voter to its delegate. The number is the voter's weight."
    return configure_panel(nodegraph.Panel(), title, description, 8, 10).targets(targets)


def create_weights_panel() -> bargauge.Panel:
    expression = select_gauge("guru_weight", by="voter, role") + " > 0"
    return (
        configure_panel(bargauge.Panel(), "Weights", "The votes that each guru holds, including its own.", 8, 10)
        .with_target(create_query(expression, "{{role}} {{voter}}").instant())
        .orientation(common_models.VizOrientation.HORIZONTAL)
        .thresholds(create_thresholds("blue"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .min(0)
    )


def create_key_ranking(title: str, description: str, expression: str, unit: str) -> bargauge.Panel:
    panel = (
        configure_panel(bargauge.Panel(), title, description, 8)
        .with_target(create_query(expression, "{{key}}").instant())
        .orientation(common_models.VizOrientation.HORIZONTAL)
        .thresholds(create_thresholds("blue"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .unit(unit)
        .no_value("none")
        .min(0)
    )
    return panel.max(1) if unit == "percentunit" else panel


def create_drift_annotation(name: str, drift_kind: str, color: str) -> dashboard.AnnotationQuery:
    expression = f"sum(increase({select_series('drifts_total', kind=drift_kind)}[$__rate_interval])) > 0"
    annotation = dashboard.AnnotationQuery().name(name).datasource(DATA_SOURCE).enable(True).icon_color(color)
    return annotation.expr(expression).step("5s").title_format(name)


def create_job_variable(name: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(DATA_SOURCE)
        .query("label_values(liquid_role, job)")
        .refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def create_rows() -> dict[str, list[Any]]:
    """Return the panels of each dashboard row, by row title."""
    voter_legend = "voter {{voter}}"
    route_matcher = 'route!~"/metrics|/live.json|/healthz|/readyz"'
    return {
        "Overview": [
            create_stat(
                "Skill",
                "The relative reduction in log loss against the base rate. At 0 there is no improvement.",
                select_gauge("skill_ratio"),
                "percentunit",
                create_thresholds("red", (0.01, "green")),
            ),
            create_stat(
                "ROC AUC",
                "For two classes. A random ranking scores 0.5.",
                select_gauge("roc_auc_ratio"),
                "none",
                create_thresholds("text"),
            ),
            create_stat(
                "Accuracy",
                "Before learning, over the last 1,000 labelled rows.",
                select_gauge("accuracy_ratio"),
                "percentunit",
                create_thresholds("text"),
            ),
            create_stat(
                "Drifts",
                "Drifts detected within the time range.",
                f"round(sum(increase({select_series('drifts_total')}[$__range])))",
                "none",
                create_thresholds("green", (1, "orange")),
            ),
            create_voter_list(
                "Students",
                "The voters that are learning.",
                select_gauge("guru", role="student", by="voter") + " > 0",
                "orange",
            ),
            create_voter_list("Experts", EXPERT_DESCRIPTION, f"{EXPERT_RATE} > {MIN_EXPERT_RATE}", "blue"),
            create_stat("Lag", "Messages not yet read.", TOTAL_LAG, "short", create_thresholds("green", (1000, "red"))),
            create_stat(
                "Trainers",
                "Exactly one process should be training.",
                f"sum({select_series('role', role='trainer')})",
                "none",
                create_thresholds("red", (1, "green"), (2, "orange")),
            ),
        ],
        "Probability scores": [
            create_time_series(
                "Log loss",
                "Before learning, compared with always predicting the base rates. Lower is better.",
                8,
                "none",
                {"model": select_gauge("log_loss"), "base rates": select_gauge("baseline_log_loss")},
            ),
            create_time_series(
                "Ranking",
                "For two classes. A random ranking has a ROC AUC of 50% and a PR AUC equal to the base rate.",
                8,
                "percentunit",
                {
                    "ROC AUC": select_gauge("roc_auc_ratio"),
                    "PR AUC": select_gauge("pr_auc_ratio"),
                    "base rate": select_gauge("base_rate_ratio"),
                },
            ),
            create_time_series(
                "At the threshold",
                "For the positive class of a binary problem.",
                8,
                "percentunit",
                {"precision": select_gauge("precision_ratio"), "recall": select_gauge("recall_ratio")},
            ),
        ],
        "Quality before the labels arrive": [
            create_estimate_panel("Accuracy", "accuracy"),
            create_estimate_panel("ROC AUC", "roc_auc"),
            create_time_series(
                "Rows in each score",
                "The unlabelled rows of the estimates, over all processes, and the labelled rows of the scores.",
                8,
                "short",
                {
                    "estimates": f"sum({select_series('estimated_rows')})",
                    "realised {{score}} scores": select_gauge("window_rows", by="score"),
                },
            ),
            create_estimate_panel("Precision", "precision"),
            create_estimate_panel("Recall", "recall"),
        ],
        "Model comparison": [
            create_time_series(
                "Skill by model",
                "For the variables job and rival.",
                8,
                "percentunit",
                select_both_models("skill_ratio"),
            ),
            create_time_series(
                "ROC AUC by model", "For two classes.", 8, "percentunit", select_both_models("roc_auc_ratio")
            ),
            create_time_series(
                "Accuracy by model", "Before learning.", 8, "percentunit", select_both_models("accuracy_ratio")
            ),
        ],
        "Column shifts": [
            create_time_series(
                "Shifted columns at the last drift",
                "Effect sizes. If there are none, the labels changed and the inputs did not.",
                12,
                "none",
                {"{{column}}: {{how}}": select_gauge("drift_shift", by="column, how")},
            ).no_value("none"),
            create_time_series(
                "Shifted columns in unlabelled traffic",
                "Effect sizes against all training data. A faulty column appears here before any label arrives.",
                12,
                "none",
                {"{{column}}: {{how}}": select_gauge("column_shift", by="column, how")},
            ).no_value("none"),
        ],
        "Accuracy and novelty": [
            create_time_series(
                "Accuracy and baseline",
                "Measured before learning. The baseline always predicts the majority class of the interval.",
                10,
                "percentunit",
                {"model": ACCURACY, "majority class": f"max({SCORED_RATE_BY_CLASS}) / ({SCORED_RATE} > 0)"},
            ),
            create_time_series(
                "Recall by class",
                "The fraction of each class's rows that were predicted correctly.",
                7,
                "percentunit",
                {"{{class}}": f"{sum_rate('correct_rows_total', by='class')} / ({SCORED_RATE_BY_CLASS} > 0)"},
            ),
            create_time_series(
                "Novelty of unlabelled traffic",
                "Near 0 for rows similar to the training data. It shows drift before any label arrives.",
                7,
                "percentunit",
                {"mean": f"{sum_rate('novelty_ratio_sum')} / ({sum_rate('novelty_ratio_count')} > 0)"},
            ),
        ],
        "Voters and delegation": [
            create_role_timeline(),
            create_delegation_graph("Delegation of learning", "student"),
            create_delegation_graph("Delegation of votes", "expert"),
            create_weights_panel(),
            create_time_series(
                "Voters' accuracy",
                "Each voter's recent score on labelled rows.",
                8,
                "percentunit",
                {voter_legend: select_gauge("voter_score_ratio", by="voter")},
            ),
            create_time_series(
                "Voters' trends",
                "The slope of each voter's recent scores. Above zero it is improving.",
                8,
                "none",
                {voter_legend: select_gauge("voter_trend", by="voter")},
            ),
            create_time_series(
                "Learners' weights",
                "Each learner's share of the student's predictions. One that stays at zero has delegated.",
                8,
                "percentunit",
                {"{{learner}}": select_gauge("learner_weight", by="learner")},
            ),
        ],
        "Label join": [
            create_time_series(
                "Label delay by class",
                "Event time from a row to its label, and the age at which a row is mature.",
                8,
                "s",
                {
                    "{{class}} {{statistic}}": select_gauge("label_delay_seconds", by="class, statistic"),
                    "maturity": select_gauge("maturity_seconds"),
                },
            ),
            create_time_series(
                "Rows with a label",
                "The fraction of recent mature rows that received a label.",
                8,
                "percentunit",
                {"labelled": select_gauge("labelled_ratio")},
            ),
            create_time_series(
                "Label problems",
                "1 while labels have stopped, or are all of one class.",
                8,
                "none",
                {"{{problem}}": select_gauge("label_problem", by="problem")},
            ),
            create_time_series(
                "Late labels",
                "Labels joined, corrected or lost, and rows defaulted or lost, per second.",
                12,
                "short",
                {"{{outcome}}": sum_rate("late_labels_total", by="outcome")},
            ),
            create_time_series(
                "Rows in the label join",
                "Rows without a label, and labelled rows that are not yet learned.",
                12,
                "short",
                {"no label": select_gauge("waiting_rows"), "labelled": select_gauge("immature_rows")},
            ),
        ],
        "Keys": [
            create_key_ranking(
                "Worst keys",
                "The lowest recent accuracies, among the keys with at least 50 rows.",
                f"sort({select_gauge('key_accuracy_ratio', by='key')})",
                "percentunit",
            ),
            create_key_ranking(
                "Drifting keys",
                "The rows that a key has learned since its drift. A key is listed for 500 rows.",
                f"sort({select_gauge('key_drift_age_rows', by='key')})",
                "short",
            ),
            create_key_ranking(
                "Delegating keys",
                "The weight of the shared model, in the keys that delegate most.",
                f"sort_desc({select_gauge('key_delegated_ratio', by='key')})",
                "percentunit",
            ),
            create_time_series(
                "Key count",
                "The keys that have a model, and those with a recent drift.",
                12,
                "short",
                {"keys": select_gauge("keys"), "drifting": select_gauge("drifting_keys")},
            ).no_value("needs --key-field"),
            create_time_series(
                "Keys by source",
                "The keys that follow the shared model, translate its predictions, or use their own model.",
                12,
                "short",
                {"{{source}}": select_gauge("keys_by_source", by="source")},
            ).no_value("needs --key-field"),
        ],
        "Throughput and latency": [
            create_time_series(
                "Lag by partition",
                "Messages not yet read.",
                8,
                "short",
                {"{{partition}}": select_gauge("lag_messages", by="partition")},
            ),
            create_time_series(
                "Throughput",
                "Rows per second, over all processes.",
                8,
                "short",
                {"learned": sum_rate("learned_rows_total"), "predicted": sum_rate("predicted_rows_total")},
            ),
            create_time_series(
                "Latency",
                "HTTP requests by route, and the trainer's time per batch.",
                8,
                "s",
                {
                    "p50 {{route}}": select_quantile(0.5, "http_request_duration_seconds", route_matcher, by="route")
                    + " > 0",
                    "p99 {{route}}": select_quantile(0.99, "http_request_duration_seconds", route_matcher, by="route")
                    + " > 0",
                    "p99 training step": select_quantile(0.99, "step_duration_seconds"),
                },
            ),
            create_time_series(
                "Rejections",
                "Messages and requests rejected per second.",
                8,
                "short",
                {"{{source}}: {{reason}}": sum_rate("rejected_total", by="source, reason") + " > 0"},
            ).no_value("none"),
            create_time_series(
                "Snapshot age",
                "A restart relearns the messages after the newest snapshot. An idle trainer saves nothing.",
                8,
                "s",
                {"age": f"time() - {select_gauge('snapshot_timestamp_seconds')}"},
            ),
            create_time_series(
                "Replica staleness",
                "Time since each standby or replica last confirmed that it had the newest model.",
                8,
                "s",
                {"{{instance}}": select_gauge("staleness_seconds", by="instance")},
            ),
        ],
    }


def render_dashboard() -> str:
    """Return the dashboard as JSON."""
    annotations = [
        create_drift_annotation("New concept", "new", "red"),
        create_drift_annotation("Concept recalled", "recalled", "green"),
    ]
    builder = (
        dashboard.Dashboard("Liquid stream")
        .uid("liquid-stream")
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(create_job_variable("job"))
        .with_variable(create_job_variable("rival"))
        .annotations(annotations)
    )
    for row_title, panels in create_rows().items():
        builder.with_row(dashboard.Row(row_title))
        for panel in panels:
            builder.with_panel(panel)
    dashboard_model = builder.build()
    for panel_id, panel in enumerate(dashboard_model.panels or [], start=1):
        panel.id_val = panel_id
    return JSONEncoder(sort_keys=True, indent=1).encode(dashboard_model) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_dashboard(), encoding="utf-8")
