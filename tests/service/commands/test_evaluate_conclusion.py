"""The conclusion, the baselines and the layout of the reports of `evaluate`."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy.signal import lfilter

from liquid_service.cli import main
from liquid_stream.evaluation.report.text import format_text_report
from tests.processes import require_program

FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("h1, p, li, th, td, .chips > span")]
  .filter((element) => !element.closest(".scroll") && element.checkVisibility())
  .filter((element) => element.getBoundingClientRect().right > innerWidth
    || element.scrollWidth > element.clientWidth + 1)
  .map((element) => element.textContent)"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def evaluate_frame(tmp_path, capsys):
    """Return a function that evaluates a frame, writes report.html, and returns the JSON result."""

    def run_command(frame, *options):
        frame.to_parquet(tmp_path / "rows.parquet", index=False)
        output_options = ["--json", "--report", str(tmp_path / "report.html")]
        exit_code = main(["evaluate", str(tmp_path / "rows.parquet"), "--forest-rows", "0", *output_options, *options])
        captured = capsys.readouterr()
        assert exit_code == 0, captured.err
        return json.loads(captured.out)

    return run_command


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def open_report(browser, tmp_path, request):
    """Return a function that opens report.html, and asserts that it fits at phone and at desktop width."""
    page = browser.new_page()
    page.set_default_timeout(120_000)

    def open_page():
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach((element) => { element.open = true; })")
        for width in 375, 1280:
            page.set_viewport_size({"width": width, "height": 900})
            if screenshot_directory := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{screenshot_directory}/{request.node.name}-{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
        return page

    yield open_page
    page.close()


def generate_rows(rng, row_count=1_500, positive_rate=0.3, separation=2):
    labels = rng.random(row_count) < positive_rate
    return pd.DataFrame(
        {"noise": rng.normal(size=row_count), "signal": rng.normal(separation * labels), "label": labels}
    )


def test_sorted_noise_is_shuffled_and_has_no_skill(evaluate_frame, rng):
    frame = generate_rows(rng, separation=0).sort_values("label")
    result = evaluate_frame(frame)
    assert result["conclusion"]["status"] == "no_skill"
    assert result["models"][0]["roc_auc"] == pytest.approx(0.5, abs=0.05)
    assert result["rows"] == len(frame)
    assert "The file is sorted by label, so its rows were shuffled." in format_text_report(result)

    in_file_order = evaluate_frame(frame, "--order", "file")
    assert in_file_order["conclusion"]["status"] == "sorted"
    assert in_file_order["previous_label_accuracy"] == (len(frame) - 2) / len(frame)


def test_file_sorted_in_blocks_scores_like_the_unsorted_file(evaluate_frame, rng):
    frame = generate_rows(rng, separation=1)
    blocks = frame.assign(block=frame.index // 250).sort_values(["block", "label"]).drop(columns="block")
    expected = evaluate_frame(frame)
    result = evaluate_frame(blocks)
    assert [expected["order"]["shuffled"], result["order"]["shuffled"]] == [False, True]
    assert result["conclusion"]["status"] == expected["conclusion"]["status"] == "useful"
    assert result["models"][0]["pr_auc"] == pytest.approx(expected["models"][0]["pr_auc"], abs=0.05)


def test_time_series_stays_in_order_and_is_compared_with_repeating_a_label(evaluate_frame, rng):
    values = lfilter([1], [1, -0.9], rng.normal(size=(2, 1_600)))
    labels = values.sum(0) > 0
    result = evaluate_frame(pd.DataFrame({"price": values[0], "label": labels}))
    assert not result["order"]["shuffled"]
    assert result["conclusion"]["status"] == "useful"
    assert result["previous_label_accuracy"] == np.sum(labels[1:] == labels[:-1]) / 1_600
    batches = labels.reshape(-1, 32)
    assert result["models"][0]["last_learned_label_accuracy"] == np.sum(batches[1:] == batches[:-1, -1:]) / 1_600
    assert "The labels come in runs." in format_text_report(result)
    assert result["missing"] == {}


def test_model_that_only_follows_the_latest_label_is_not_recommended(evaluate_frame, rng):
    frame = generate_rows(rng, 600).assign(time=range(600), label=np.cumsum(rng.random(600) < 0.02) % 2)
    assert evaluate_frame(frame, "--batch-size", "1")["conclusion"]["status"] == "no_better_than_last_label"


def test_leak_leads_the_conclusion_until_it_is_ignored(evaluate_frame, open_report, rng):
    name = "<b>" + "minutes_late_at_arrival" * 8
    frame = generate_rows(rng)
    frame[name] = np.where(frame["label"], 1, -1) * rng.random(len(frame))
    result = evaluate_frame(frame)
    assert result["conclusion"]["status"] == "leak"
    assert format_text_report(result).splitlines()[2] == f"Do not rely on these scores yet: {name!r} is a likely leak."
    page = open_report()
    assert page.locator("#verdict.new p").all_inner_texts() == result["conclusion"]["sentences"]
    assert page.locator("#importance th").first.inner_text() == name

    result = evaluate_frame(frame, "--ignore", name)
    assert result["conclusion"]["status"] == "useful"
    most_important = result["models"][0]["important_columns"][0]
    assert most_important["column"] == "signal"
    assert most_important["importance"] > 0.8
    assert "Most important columns for Territories: 'signal'" in format_text_report(result)


def test_few_positive_rows_give_no_verdict(evaluate_frame, rng):
    result = evaluate_frame(generate_rows(rng, 300, positive_rate=0.01, separation=5))
    assert result["conclusion"]["status"] == "too_few_rows"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label minutes", "The target is numeric: column 'minutes'"),
        ("--order shuffled --context label", "need the file's order"),
    ],
)
def test_numeric_target_and_conflicting_options_are_refused(tmp_path, capsys, rng, options, message):
    generate_rows(rng).assign(minutes=rng.integers(-30, 90, 1_500)).to_csv(tmp_path / "rows.csv", index=False)
    assert main(["evaluate", str(tmp_path / "rows.csv"), *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_report_fits_with_many_long_class_names(evaluate_frame, open_report, rng):
    class_indices = rng.integers(40, size=400)
    labels = [f"balance_not_updated_after_cheque_or_cash_deposit_{index}" for index in class_indices]
    evaluate_frame(pd.DataFrame({"x" * 150: rng.normal(class_indices), "label": labels}), "--model", "kbat")
    assert open_report().locator(".recall th:first-child").count() == 40


def test_curve_of_a_rare_class_stays_near_the_overall_skill(evaluate_frame, open_report, rng):
    result = evaluate_frame(generate_rows(rng, 24_000, positive_rate=0.005), "--batch-size", "200")
    model = result["models"][0]
    relative_losses = np.array([point["relative_log_loss"] for point in model["curve"]])
    assert np.abs(np.diff(relative_losses[30:])).mean() < 0.02
    assert np.median(relative_losses) == pytest.approx(1 - model["skill"], abs=0.1)
    curve_height = open_report().locator("polyline.m0").bounding_box()["height"]
    assert 0 < curve_height < 110


def test_row_counts_and_row_numbers_agree_with_contexts(evaluate_frame, open_report, rng):
    frame = generate_rows(rng, 3_000, separation=3).assign(month=["january"] * 1_500 + ["february" * 20] * 1_500)
    frame["label"] ^= frame.index >= 1_500
    result = evaluate_frame(frame, "--context", "month")
    counts = f"3,000 rows ({result['rows']:,} learned, {3_000 - result['rows']:,} held out)"
    assert counts in format_text_report(result)
    page = open_report()
    assert counts in page.locator("header").inner_text()
    (drift,) = result["models"][0]["drifts"]
    drift_position = float(page.locator("circle.drift").get_attribute("cx").rstrip("%"))
    assert drift_position == pytest.approx(100 * drift["row"] / 3_000, abs=0.2)
    assert "3,000" in page.locator("#stream svg text").all_text_contents()
