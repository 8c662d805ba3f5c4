import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from liquid_service.cli import main
from liquid_stream import LiquidClassifier
from liquid_stream.evaluation.model_registry import MODEL_SPECS
from tests.processes import require_program


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory with plants.csv.

    It checks the exit code, and returns standard output, or standard error with `expect_failure`.
    """
    monkeypatch.chdir(tmp_path)
    generate_plants().to_csv("plants.csv", index=False)

    def run_command(command_line, expect_failure=False):
        exit_code = main(command_line.split())
        captured = capsys.readouterr()
        assert exit_code == (1 if expect_failure else 0), captured.err
        return captured.err if expect_failure else captured.out

    return run_command


def generate_plants(class_names=("fern", "moss", "oak", "pine")):
    """Return 400 rows of the first two classes, followed by 400 rows of the other two."""
    rng = np.random.default_rng(0)
    class_indices = np.repeat([0, 2], 400) + rng.integers(0, 2, 800)
    return pd.DataFrame(
        {
            "season": np.where(class_indices < 2, "spring", "autumn"),
            "height": (1000 * class_indices + rng.normal(0, 50, 800)).round(2),
            "plot": rng.choice(["north", "south", "12"], 800),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, 800), "D"),
            "kind": np.array(class_names)[class_indices],
        }
    )


def parse_summaries(json_output):
    """Return the model summaries without their throughput, which varies between runs."""
    return [{**model, "rows_per_second": None} for model in json.loads(json_output)["models"]]


def test_evaluate_text_output_matches_json_output(run_cli):
    text = run_cli("evaluate plants.csv --label kind")
    result = json.loads(run_cli("evaluate plants.csv --label kind --json"))
    assert result["columns"] == {"season": "category", "height": "number", "plot": "category", "seen": "date"}
    assert "Read as category: 'plot', 'season'." in text
    assert [model["name"] for model in result["models"]] == ["territories", "single", "forest"]
    assert result["models"][0]["accuracy"] > 0.8
    for model in result["models"]:
        line = next(line for line in text.splitlines() if line.startswith(model["title"] + "  "))
        expected_cells = [f"{model['accuracy']:.1%}", f"{model['log_loss']:.4f}", f"{model['macro_f1']:.1%}"]
        assert line.split()[-5:-2] == expected_cells
    assert f"at row {result['models'][0]['drifts'][0]['row']}" in text


def test_forest_stopped_early_is_compared_on_same_rows(run_cli):
    generate_plants()[:96].to_csv("prefix.csv", index=False)
    territories, single_net, _ = parse_summaries(run_cli("evaluate prefix.csv --label kind --json"))
    text = run_cli("evaluate plants.csv --label kind --forest-rows 96")
    assert "River's forest (first 96 rows)" in text
    assert f"same rows: Territories {territories['accuracy']:.1%}, Single net {single_net['accuracy']:.1%}" in text


def test_all_file_formats_produce_identical_scores(run_cli):
    plants = generate_plants()
    plants.to_csv("de.csv.gz", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-8-sig", index=False)
    plants.to_json("plants.jsonl", orient="records", lines=True, date_format="iso")
    plants.to_parquet("plants.parquet")
    expected = parse_summaries(run_cli("evaluate plants.csv --label kind --json"))
    for file_name in "de.csv.gz", "plants.jsonl", "plants.parquet":
        assert parse_summaries(run_cli(f"evaluate {file_name} --label Kind --json")) == expected


def test_context_column_adds_accuracy_matrix_on_held_out_rows(run_cli):
    result = json.loads(run_cli("evaluate plants.csv --label kind --context season --json"))
    summary = result["models"][0]
    assert "season" not in result["columns"]
    assert [context["name"] for context in result["contexts"]] == ["spring", "autumn"]
    assert result["rows"] + sum(context["test_rows"] for context in result["contexts"]) == 800
    assert np.array(summary["matrix"]) == pytest.approx(np.array([[1, 0], [1, 1]]), abs=0.1)
    assert summary["forgetting"] == summary["matrix"][0][0] - summary["matrix"][1][0]


def test_every_model_runs_on_built_in_stream(run_cli):
    names = [name for name in MODEL_SPECS if name != "forest"]
    model_flags = " ".join(f"--model {name}" for name in names)
    models = parse_summaries(run_cli(f"evaluate split-segments {model_flags} --forest-rows 0 --tell-task --json"))
    assert [model["name"] for model in models] == names
    assert all(model["accuracy"] > 0.3 and np.shape(model["matrix"]) == (4, 4) for model in models)
    assert models[names.index("progressive")]["forgetting"] == 0


def test_html_report_is_self_contained_and_escapes_user_text(run_cli, tmp_path):
    markup = ["<script>document.title='ran'</script>", '"><img src=x>', "</title></svg><b>x", "{{ 7 * 7 }}"]
    table = generate_plants(markup).rename(columns={"height": markup[0]}).replace({"season": {"spring": markup[2]}})
    table.to_csv("markup.csv", index=False)
    summary = parse_summaries(run_cli("evaluate markup.csv --label kind --context season --report out.html --json"))[0]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        request_urls = []
        console_messages = []
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto((tmp_path / "out.html").as_uri())
        assert len(request_urls) == 1
        assert console_messages == []
        assert page.locator("script, img").count() == 0
        assert set(page.locator(".recall th:first-child").all_inner_texts()) == set(markup)
        assert page.locator("#scores tr.m0 td").first.inner_text() == f"{summary['accuracy']:.1%}"
        assert [curve.bounding_box()["width"] > 500 for curve in page.locator("polyline").all()] == [True] * 3
        assert page.locator("circle.drift").count() == len(summary["drifts"])
        cells = page.locator("#contexts .matrix").first.locator(".heat").all_inner_texts()
        assert cells == [f"{100 * accuracy:.0f}" for row in summary["matrix"] for accuracy in row]


def test_file_too_short_for_holdout_reports_undefined_scores(run_cli, tmp_path):
    (tmp_path / "short.csv").write_text("c,x,label\na,1,y\nb,2,n\n")
    assert "n/a" in run_cli("evaluate short.csv --context c --report out.html")
    assert "n/a" in (tmp_path / "out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plants.csv --label sort", "no column 'sort'; its columns are 'season', 'height', 'plot', 'seen', 'kind'"),
        ("plants.csv --label kind --ignore hieght", "no column 'hieght'"),
        ("plant.csv", "neither a file nor a built-in stream (split-digits"),
        ("sea --model tree", "choose from territories, student-expert, kbat, full-ensemble, fast, lwf"),
        ("sea --label kind", "are for files"),
        ("plants.csv --label kind --report plants.csv", "would replace"),
        ("plants.csv --label kind --report no/out.html", "a directory that exists"),
        ("plants.csv --label kind --model lwf --save m", "lwf has no snapshot format"),
        ("plants.csv --label kind --tell-task", "needs --context"),
    ],
)
def test_evaluate_reports_invalid_arguments(run_cli, arguments, message):
    assert message in run_cli(f"evaluate {arguments}", expect_failure=True)


def test_predict_matches_saved_model_in_every_output_format(run_cli):
    run_cli("evaluate plants.csv --label kind --forest-rows 0 --save model")
    plants = generate_plants()
    expected = LiquidClassifier.load("model").predict_proba_many(plants.drop(columns="kind"))
    command_line = "predict plants.csv --snapshot model --keep kind --probabilities"
    for file_name in "out.csv", "out.jsonl", "out.parquet":
        run_cli(f"{command_line} --output {file_name}")
    outputs = [
        pd.read_csv(io.StringIO(run_cli(command_line))),
        pd.read_csv("out.csv"),
        pd.read_json("out.jsonl", lines=True),
        pd.read_parquet("out.parquet"),
    ]
    for output in outputs:
        assert list(output) == ["kind", "prediction", "confidence", "p(fern)", "p(moss)", "p(oak)", "p(pine)"]
        assert output["kind"].tolist() == plants["kind"].tolist()
        assert output["prediction"].tolist() == expected.idxmax(axis=1).tolist()
        np.testing.assert_allclose(output.iloc[:, 2:], np.c_[expected.max(axis=1), expected], atol=1e-5)


def test_predict_parses_digits_as_categories_if_model_column_is_categorical(run_cli, tmp_path):
    model = LiquidClassifier(seed=0)
    for _ in range(30):
        model.learn_many([{7: "12"}, {7: "13"}, {7: "north"}] * 10, [1, 2, 3] * 10)
    model.save("model")
    (tmp_path / "new.csv").write_text("7\n13\n12\n")
    _, *lines = run_cli("predict new.csv --snapshot model").splitlines()
    assert [line.split(",")[0] for line in lines] == ["2", "1"]


def test_predict_escapes_spreadsheet_formulas_in_csv(run_cli):
    plants = generate_plants(["=1+1", "@SUM(A1)", "-2+3", "+cmd|x"])
    plants.assign(**{"=note": ["\t=A1", "-1.5"] * 400}).to_csv("formulas.csv")
    run_cli("evaluate formulas.csv --label kind --ignore =note --forest-rows 0 --save model")
    header, *rows = csv.reader(io.StringIO(run_cli("predict formulas.csv --snapshot model --keep =note")))
    assert header[0] == "'=note"
    assert {row[0] for row in rows} == {"'\t=A1", "-1.5"}
    assert {row[1] for row in rows} == {"'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd|x"}


def test_predict_reports_invalid_arguments_and_leaves_output_unchanged(run_cli, tmp_path):
    run_cli("evaluate plants.csv --label kind --forest-rows 0 --save model")
    generate_plants().drop(columns="height").to_csv("no-height.csv", index=False)
    LiquidClassifier().save("untrained")
    (tmp_path / "out.csv").write_text("earlier")
    for arguments, message in [
        ("no-height.csv --snapshot model", "lacks 1 column(s) that the model learned: 'height'"),
        ("plants.csv --snapshot plants.csv", "not a liquid_stream snapshot"),
        ("plants.csv --snapshot untrained", "has learned nothing"),
        ("plants.csv --snapshot .", "contains no valid snapshot"),
        ("plants.csv --snapshot model --keep id", "no column 'id'"),
    ]:
        assert message in run_cli(f"predict {arguments} --output out.csv", expect_failure=True)
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(run_cli("predict no-height.csv --snapshot model --allow-missing").splitlines()) == 801


def test_predict_uses_newest_valid_snapshot_of_running_service(run_cli, start_service):
    service = start_service()
    run_cli(f"produce plants.csv --label kind --url {service.url}")
    service.wait_for_status(rows_learned=800)
    service.wait_for_snapshot()
    (service.state_dir / "snapshots" / "999999999999.liquid").write_bytes(b"LIQUID")
    output = pd.read_csv(io.StringIO(run_cli(f"predict plants.csv --snapshot {service.state_dir}")))
    expected = service.node.view.model.predict_proba_many(generate_plants().drop(columns="kind"))
    np.testing.assert_allclose(output["confidence"], expected.max(axis=1), atol=1e-5)


def test_columns_flag_overrides_kinds_and_missing_values_are_counted(run_cli):
    plants = generate_plants().assign(zip=[10115, 80331] * 400, rain=["n/a", 1.5, 2, 3] * 200)
    plants.to_csv("extended.csv", index=False)
    options = "--label kind --columns ZIP=category,seen=ignore --forest-rows 0 --json --save model"
    result = json.loads(run_cli(f"evaluate extended.csv {options}"))
    assert result["columns"]["zip"] == "category"
    assert result["columns"]["seen"] == "ignored"
    assert result["missing"] == {"rain": 200}
    assert LiquidClassifier.load("model").kinds == result["columns"]
    assert len(run_cli("predict extended.csv --snapshot model").splitlines()) == 801


@pytest.mark.parametrize("day_flag", ["--ignore", "--context"])
def test_drift_rows_are_file_indices_and_label_delay_worsens_scores(tmp_path, capsys, day_flag):
    rng = np.random.default_rng(0)
    feature = rng.normal(size=8000)
    row_indices = np.arange(8000)
    labels = pd.Series((feature > 0) ^ (row_indices >= 5000)).where(rng.random(8000) > 0.3)
    path = tmp_path / "flip.csv"
    pd.DataFrame({"a": feature, "day": row_indices // 4000, "label": labels}).to_csv(path, index=False)
    assert main(["evaluate", str(path), "--forest-rows", "0", "--json", "--label-delay", "500", day_flag, "day"]) == 0
    delayed, _, undelayed = json.loads(capsys.readouterr().out)["models"]
    for model in delayed, undelayed:
        (drift,) = model["drifts"]
        assert abs(drift["row"] - 5000) < 30
        assert drift["moved"] == []
    assert delayed["log_loss"] > 2 * undelayed["log_loss"]
    assert delayed["roc_auc"] < undelayed["roc_auc"]


def test_evaluate_warns_about_model_no_better_than_chance(tmp_path, capsys):
    rng = np.random.default_rng(0)
    path = tmp_path / "clicks.csv"
    pd.DataFrame({"a": rng.random(20_000), "label": rng.random(20_000) < 0.003}).to_csv(path)
    assert main(["evaluate", str(path), "--forest-rows", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[2].startswith("Do not use it")
