import base64
import json
import os
import re
import socket
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from liquid_service.cli import main
from liquid_service.client import encode_json
from liquid_service.monitoring import history
from liquid_stream.datasets import load_stream
from tests.processes import require_program, wait_until
from tests.service.drifting_stream import PROBE_ROWS, encode_batch, generate_batch
from tests.service.harness import LONG_LEASE_SECONDS
from tests.service.keyed import tenants

TIMEOUT_MS = 120_000
expect.set_options(timeout=TIMEOUT_MS)

FIND_READABILITY_PROBLEMS_SCRIPT = """() => {
  const MIN_CONTRAST_RATIO = 4.5;
  const MIN_FONT_SIZE_PX = 11.5;
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const linearizeChannel = (value) => (value < 10.3 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  // The relative luminance of the colours composited over white.
  const computeLuminance = (...colors) => {
    for (const color of ["#fff", ...colors]) {
      context.fillStyle = color;
      context.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map(linearizeChannel);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const problems = document.documentElement.scrollWidth > innerWidth ? ["horizontal overflow"] : [];
  for (const element of document.querySelectorAll("body *")) {
    const hasText = [...element.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim());
    if (!hasText || !element.getBoundingClientRect().width) continue;
    const card = element.closest("#headline ~ * .card, #headline ~ .card");
    if (card && element.getBoundingClientRect().right > card.getBoundingClientRect().right) {
      problems.push(`out of view: ${element.textContent}`);
    }
    const style = getComputedStyle(element);
    const backgrounds = [];
    for (let ancestor = element; ancestor; ancestor = ancestor.parentElement) {
      backgrounds.unshift(getComputedStyle(ancestor).backgroundColor);
    }
    if (element.matches(".guru text")) backgrounds.push(getComputedStyle(element.previousSibling).fill);
    const textColor = element.ownerSVGElement ? style.fill : style.color;
    const ratio = (computeLuminance(...backgrounds, textColor) + 0.05) / (computeLuminance(...backgrounds) + 0.05);
    if (Math.max(ratio, 1 / ratio) < MIN_CONTRAST_RATIO) problems.push(`low contrast: ${element.textContent}`);
    const transform = element.getScreenCTM?.() ?? { a: 1, b: 0 };
    const fontSize = parseFloat(style.fontSize) * Math.hypot(transform.a, transform.b);
    if (fontSize < MIN_FONT_SIZE_PX) problems.push(`small font: ${element.textContent}`);
  }
  return problems;
}"""
SCREENSHOT_DIRECTORY = os.environ.get("SCREENSHOTS")
"""If set, the tests save screenshots in this directory."""


@pytest.fixture(scope="module")
def browser():
    executable_path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable_path, args=["--disable-quic", "--host-resolver-rules=MAP other.test 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """A browser tab that fails the test on a script error or a content security policy violation."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(TIMEOUT_MS)
    script_errors = []
    console_messages = []
    page.on("pageerror", lambda error: script_errors.append(str(error)))
    page.on("console", lambda message: console_messages.append(message.text))
    yield page
    page.close()
    assert script_errors == []
    assert [message for message in console_messages if "Failed to load resource" not in message] == []


def learn_batches(service, batch_indices):
    for batch_index in batch_indices:
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(rows_learned=16 * batch_indices.stop)


def wait_for_value(get_value, expected):
    """Poll `get_value` until it returns `expected`. The page changes at any time, so a single read is a race."""
    values = []

    def is_expected():
        values.append(get_value())
        return values[-1] == expected

    try:
        wait_until(is_expected, repr(expected))
    except AssertionError as error:
        raise AssertionError(f"{error}; the last value was {values[-1]!r}") from None


def expect_script_result(page, script, expected):
    wait_for_value(lambda: page.evaluate(script), expected)


def expect_texts_in_any_order(locator, expected_texts):
    wait_for_value(lambda: sorted(locator.all_text_contents()), sorted(expected_texts))


def expect_no_horizontal_overflow(page):
    expect_script_result(page, "document.documentElement.scrollWidth <= innerWidth", True)


def locate_tile(page, title):
    return page.locator("#tiles .card", has=page.get_by_role("heading", name=title))


def assert_readable(page, screenshot_name):
    """Assert that all text is in view and meets WCAG AA at desktop and phone width, in both themes."""
    for width, color_scheme in (1280, "dark"), (390, "dark"), (390, "light"), (1280, "light"):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=color_scheme)
        is_dark = color_scheme == "dark"
        expect_script_result(page, "[innerWidth, matchMedia('(prefers-color-scheme: dark)').matches]", [width, is_dark])
        expect_script_result(page, FIND_READABILITY_PROBLEMS_SCRIPT, [])
        if SCREENSHOT_DIRECTORY:
            page.screenshot(path=f"{SCREENSHOT_DIRECTORY}/{screenshot_name}-{width}-{color_scheme}.png", full_page=True)


def test_page_shows_a_drift_and_makes_no_external_requests(start_service, page, monkeypatch):
    monkeypatch.setattr(history, "RATE_WINDOW_SECONDS", 3600)  # the headline names a student only within this window
    service = start_service()
    requested_urls = set()
    page.on("request", lambda request: requested_urls.add(request.url))
    page.goto(service.url)
    expect(page.locator("#headline")).to_have_text("Waiting for the first labelled rows.")

    learn_batches(service, range(20))
    expect(page.locator("#headline")).to_contain_text("Voter 0 is learning")
    learn_batches(service, range(20, 40))
    service.post_and_parse("/predict", {"X": PROBE_ROWS})
    expect(page.locator("#headline")).to_contain_text("Voter 1 is learning")
    expect(page.locator("#history .drift.new")).to_have_text("voter 1")
    expect(page.locator("#drifts li")).to_have_count(1)
    expect(page.locator("#drifts .reason")).to_contain_text("b: higher")
    expect(page.locator("#contexts li")).to_have_count(2)
    status = service.get_status()
    scores = [f"{status['accuracy']:.1%}", f"{status['scores']['skill']:.0%}"]
    expect(page.locator("#tiles .value")).to_have_text([*scores, "640", "1", "4", "0"])
    expect_texts_in_any_order(page.locator("#recall .name"), ["ant", "bee", "cow", "dog"])
    expect(page.locator("#voters tr").nth(1).locator(".chip")).to_contain_text(["cow", "dog"])
    has_height_script = "lanes => lanes.map((lane) => lane.getBBox().height > 0)"
    student_lanes = page.locator("#history .activity.student")
    wait_for_value(lambda: student_lanes.evaluate_all(has_height_script), [True] * 2 + [False] * 6)
    expect(page.locator("#shifts")).to_have_text("Too few rows to compare: 4 are sampled, and 64 are needed.")

    expect(page.locator("#graph .guru")).to_have_text([str(voter) for voter in service.get_status()["experts"]])
    page.locator("#graph-role").get_by_text("Learning").click()
    expect(page.locator("#graph .guru")).to_have_text(["1"])
    expect(page.locator("#graph .edge")).to_have_count(7)
    page.locator("#history").hover()
    expect(page.locator("#tooltip")).to_contain_text("majority class")
    assert requested_urls == {f"{service.url}/", f"{service.url}/live.json"}

    service.stop()
    expect(page.locator("#status")).to_contain_text("no response")


def test_labels_are_escaped_and_fit_a_narrow_viewport(start_service, page):
    labels = ["<img src=x onerror=alert(1)>", "</script><b>bold", "w" * 64]
    service = start_service()
    service.post_and_parse("/learn", json.dumps({"X": PROBE_ROWS[:3], "y": labels}).encode())
    page.set_viewport_size({"width": 380, "height": 800})
    page.goto(service.url)
    expect_texts_in_any_order(page.locator("#recall .name"), labels)
    expect(page.locator("img, .chip b, .name b")).to_have_count(0)
    expect_no_horizontal_overflow(page)

    expect(page.locator("#history .lane")).to_have_count(8)
    page.set_viewport_size({"width": 20, "height": 800})
    expect(page.locator("#history .lane").first).to_have_attribute("width", "174")


def test_theme_follows_the_system_preference_until_toggled(start_service, page):
    def is_dark_theme():
        background_color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        red_channel = int(background_color.removeprefix("rgb(").split(",")[0])
        return red_channel < 128

    page.goto(start_service().url)
    wait_for_value(is_dark_theme, False)
    page.emulate_media(color_scheme="dark")
    wait_for_value(is_dark_theme, True)
    page.locator("#theme").click()
    page.reload()
    wait_for_value(is_dark_theme, False)


def test_page_is_hidden_until_a_valid_token_is_entered(start_service, page):
    page.goto(start_service(predict_token="reader", teach_token="teacher").url)
    page.get_by_label("Token").fill("wrong")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#login")).to_contain_text("rejected")
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("Token").fill("reader")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#headline")).to_be_visible()
    expect(page.locator("#login")).to_be_hidden()
    assert "reader" not in page.url
    page.get_by_role("link", name="Metrics").click()
    expect(page.locator("#metrics-text")).to_contain_text("liquid_role")


def test_history_persists_across_restart_and_reverts_on_rollback(start_service, page):
    service = start_service(keep_snapshots=50)
    learn_batches(service, range(20))
    snapshot_id = service.wait_for_snapshot()["id"]
    accuracy = service.get_status()["accuracy"]
    learn_batches(service, range(20, 40))
    service.stop()
    restarted = start_service(state_dir=service.state_dir, keep_snapshots=50)
    page.goto(restarted.url)
    expect(page.locator("#history .event")).to_have_text("restart")
    expect(page.locator("#history .drift.new")).to_have_count(1)
    expect(page.locator("#headline")).to_have_text("Idle, and ready to predict.")
    expect(page.locator("#recall .name")).to_have_count(4)
    expect(locate_tile(page, "Accuracy")).to_contain_text("640 labelled rows")
    assert_readable(page, "restart")

    restarted.post_and_parse("/rollback", {"snapshot": snapshot_id, "mode": "skip"})
    expect(page.locator("#history .event")).to_have_text("rollback")
    expect(page.locator("#drifts")).to_have_text("None so far.")
    expect(page.locator("#tiles .value").first).to_have_text(f"{accuracy:.1%}")
    expect(page.locator("#recall .name")).to_have_count(2)
    assert_readable(page, "rollback")


def test_page_reports_snapshot_and_trainer_failures(start_service, page):
    service = start_service()
    learn_batches(service, range(2))
    page.goto(service.url)
    snapshot_directory = service.state_dir / "snapshots"
    renamed_directory = snapshot_directory.rename(service.state_dir / "renamed")
    learn_batches(service, range(2, 3))
    expect(page.locator("#headline")).to_contain_text("Snapshots cannot be written")
    renamed_directory.rename(snapshot_directory)
    expect(page.locator("#status")).to_have_text("live · trainer")
    with closing(sqlite3.connect(service.state_dir / "log.sqlite")) as connection:
        connection.execute("ALTER TABLE messages RENAME TO renamed")
    expect(page.locator("#headline")).to_contain_text("A thread has failed")
    expect(page.locator("#status.error")).to_have_text("trainer · error")
    assert_readable(page, "failed")


def test_replica_shows_the_trainer_history_and_marks_a_failover(start_service, kafka_settings, page):
    trainer = start_service(**kafka_settings)
    standby = start_service(**kafka_settings, lease_seconds=LONG_LEASE_SECONDS)
    replica = start_service(**kafka_settings, role="replica")
    learn_batches(trainer, range(40))
    page.goto(replica.url)
    expect(page.locator("#headline")).to_contain_text("This replica serves")
    expect(page.locator("#history .drift.new")).to_have_count(1)
    expect(page.locator("#tiles")).to_contain_text("640 labelled rows")
    X, _ = generate_batch(20, row_count=100)
    replica.post_and_parse("/predict", {"X": [row | {"c": None} for row in X]})
    expect(page.locator("#status.error")).to_have_text("replica · missing columns")
    expect(page.locator("#estimates .estimated")).to_contain_text("100 unlabelled rows")
    assert_readable(page, "replica")
    trainer.stop()
    learn_batches(standby, range(40, 60))
    expect(page.locator("#history .event")).to_have_text("failover")
    page.goto(standby.url)
    expect(page.locator("#history .event")).to_have_text("failover")
    expect(page.locator("#history .drift")).to_have_count(2)
    assert_readable(page, "failover")


def test_imbalanced_stream_shows_skill_first_and_lists_a_missing_column(start_service, page):
    service = start_service()
    payments, *_ = load_stream("payments").train
    for X, y in payments.batches(500):
        service.wait_for_status(rows_learned=X.index[0])
        service.post_and_parse("/learn", encode_json(X, y))
    service.wait_for_status(rows_learned=len(payments))
    page.goto(service.url)
    expect(page.locator("#tiles h2").first).to_have_text("Skill over the base rate")
    expect(page.locator("#status.success")).to_have_text("live · trainer")
    service.post_and_parse("/predict", encode_json(payments.X[:200].drop(columns="amount")))
    expect(page.locator("#shifts .reason")).to_have_text("amount: more often missing")
    expect(page.locator("#status.error")).to_have_text("trainer · missing columns")
    expect(page.locator("#problems .error")).to_contain_text("for prediction: amount.")
    status = service.get_status()
    for kind, scores in ("estimated", status["estimated_scores"]), ("realised", status["scores"]):
        expect(page.locator(f"#estimates .{kind} b").last).to_have_text(re.compile(r"[01]\.\d{3}"))
        expect(page.locator(f"#estimates .{kind} .note").last).to_contain_text(f"{scores['rows']:,} ")
    assert_readable(page, "payments")

    service.post_and_parse("/learn", encode_json(payments.X[:500], ~payments.y[:500]))
    expect(page.locator("#drifts .reason")).to_have_text("the labels changed over the same inputs")


def test_tiles_update_while_a_value_is_selected(start_service, page):
    service = start_service()
    learn_batches(service, range(1))
    service.post_and_parse("/predict", {"X": PROBE_ROWS})
    page.goto(service.url)
    learned_count = locate_tile(page, "Rows learned").locator(".value")
    predicted_count = locate_tile(page, "Rows predicted").locator(".value")
    expect(page.locator("#shifts")).to_have_text("Too few rows to compare: 16 are learned, and 32 are needed.")
    learn_batches(service, range(1, 2))
    expect(learned_count).to_have_text("32")

    predicted_count.select_text()
    learn_batches(service, range(2, 3))
    expect(learned_count).to_have_text("48")
    expect_script_result(page, "String(getSelection())", "4")
    service.post_and_parse("/predict", {"X": PROBE_ROWS})
    expect(predicted_count).to_have_text("8")


def test_page_reports_an_unreachable_log(start_service, kafka_settings, page):
    service = start_service(**kafka_settings)
    learn_batches(service, range(4))
    service.stop()
    with socket.socket() as closed_socket:  # it reserves a port, and refuses connections
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        page.goto(start_service(state_dir=service.state_dir, **kafka_settings | {"kafka": address}).url)
        expect(page.locator("#status.error")).to_have_text("standby · log unavailable")
        expect(page.locator("#problems .error")).to_contain_text("The log cannot be reached")
        expect(locate_tile(page, "Rows learned")).to_contain_text("64")
        assert_readable(page, "unreachable")


def test_page_is_readable_with_long_names_and_many_voters(start_service, page):
    service = start_service(n_voters=30)
    class_names = [f"balance_not_updated_after_cheque_or_cash_deposit_of_kind_{index}" for index in range(50)]
    column_name = "customer_" * 20
    for _ in range(3):
        X = [{column_name: index * 7 % 45} for index in range(50)]
        service.post_and_parse("/learn", {"X": X * 4, "y": class_names * 4})
    service.wait_for_status(rows_learned=600)
    service.post_and_parse("/predict", {"X": [{column_name: 1000 + index} for index in range(100)]})
    page.goto(service.url)
    expect(page.locator("#status.warning")).to_have_text("trainer · shifted columns")
    expect(page.locator("#problems .warning")).to_contain_text(f"{column_name} (higher)")
    expect_texts_in_any_order(page.locator("#recall .name"), class_names)

    def is_recall_sorted():
        recalls = [int(text[:-1]) for text in page.locator("#recall .number").all_text_contents()]
        return recalls == sorted(recalls)

    wait_for_value(is_recall_sorted, True)
    expect(page.locator("#graph .node")).to_have_count(30)
    assert_readable(page, "many")


def test_status_page_and_reports_name_the_unusable_columns(start_service, page, tmp_path, capsys):
    long_name = "<b>" + "request" * 12
    amounts = [base64.b64encode((400 + 37 * i).to_bytes(2)).decode() for i in range(300)]
    rows = [{"amount": amount, "coupon": None, long_name: f"r{i}", "n": i % 2} for i, amount in enumerate(amounts)]
    y = [i % 2 for i in range(300)]
    service = start_service()
    page.goto(service.url)
    expect(page.locator("#headline")).to_have_text("Waiting for the first labelled rows.")
    expect(page.locator("#column-problems-card")).to_be_hidden()
    service.post_and_parse("/learn", {"X": rows, "y": y})
    service.post_and_parse("/learn", {"x": rows[0] | {"n": "many"}, "y": 0})
    problems = service.wait_for_status(rows_learned=301, rejected=0)["column_problems"]
    expected_causes = {"amount": "base64", "n": "invalid", "coupon": "missing", long_name: "unique"}
    assert {problem["column"]: problem["cause"] for problem in problems} == expected_causes
    expect(page.locator("#column-problems b")).to_have_text(list(expected_causes))
    expect(page.locator("#column-problems .reason").first).to_contain_text("decimal.handling.mode")
    assert_readable(page, "column-problems")

    pd.DataFrame(rows).assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    options = ["--label", "label", "--forest-rows", "0", "--report", str(tmp_path / "report.html")]
    assert main(["evaluate", str(tmp_path / "rows.csv"), *options]) == 0
    assert f"Check '{long_name}': almost all" in capsys.readouterr().out
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#column-problems b")).to_have_text(["'amount'", f"'{long_name}'"])
    expect(page.locator("#column-problems li").first).to_contain_text("decimal.handling.mode")
    assert_readable(page, "report-column-problems")


def test_non_loopback_hostname_shows_the_host_error_instead_of_login(start_service, page):
    page.goto(start_service().url.replace("127.0.0.1", "other.test"))
    expect(page.locator("#access-error")).to_contain_text("Host header")
    expect(page.locator("#login")).to_be_hidden()


def test_swagger_examples_learn_and_predict(start_service, page):
    service = start_service()
    requested_urls = set()
    page.on("request", lambda request: requested_urls.add(request.url))
    page.set_viewport_size({"width": 390, "height": 900})
    page.goto(f"{service.url}/docs")
    for path, expected_text in ("/learn", '"rows": 2'), ("/predict", '"rain"'):
        block = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
        block.locator(".opblock-summary-control").click()
        expect(block.locator("textarea")).to_have_value(re.compile("temp"))
        block.get_by_role("button", name="Execute").click()
        expect(block.locator(".live-responses-table")).to_contain_text(expected_text)
        service.wait_for_status(rows_learned=2)
    expect(block.locator('tr[data-code="200"] .example')).to_contain_text(re.compile(r'"predictions": \[\s*"rain"'))
    assert all(url.startswith(service.url) for url in requested_urls)
    expect_no_horizontal_overflow(page)
    if SCREENSHOT_DIRECTORY:
        page.screenshot(path=f"{SCREENSHOT_DIRECTORY}/docs.png")


def test_evaluation_report_has_a_summary_and_is_readable(page, tmp_path):
    assert main(["evaluate", "payments", "--forest-rows", "500", "--report", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#verdict")).to_contain_text("beats guessing by the base rate")
    expect(page.locator("#scores th").nth(1)).to_have_text("ROC AUC")
    expect(page.locator("#classes")).to_contain_text("cannot be compared")
    assert page.locator("#calibration circle").count() > 5
    assert_readable(page, "report")


@pytest.mark.parametrize("width", [1280, 375])
def test_label_health_shows_delays_corrections_and_problems(start_service, page, width):
    service = start_service()
    page.set_viewport_size({"width": width, "height": 900})
    service.post_and_parse("/predict", {"X": PROBE_ROWS * 25, "ids": list(range(100))})
    service.post_and_parse("/label", {"ids": list(range(1, 31)), "y": ["<b>fraud</b>"] * 30})
    page.goto(service.url)
    expect(page.locator("#labels .problem")).to_contain_text("set default_label")
    expect(page.locator("#status")).to_contain_text("check the labels")
    service.post_and_parse("/label", {"ids": [0, 1, *range(31, 40)], "y": ["fine"] * 11})
    expect(page.locator("#labels dd")).to_contain_text(["60", "0", "100.0%", "1"])
    expect(page.locator("#labels .problem")).to_have_count(0)
    expect(page.locator("#labels .chip")).to_have_text(["<b>fraud</b>", "fine"])
    expect_no_horizontal_overflow(page)


def test_page_and_metrics_show_the_worst_the_drifting_and_the_delegating_keys(start_service, page):
    service = start_service(key_field="tenant", shared_model=True)
    new_keys = [f"<b>new {index}</b>" for index in range(12)]
    new_batch = [{"tenant": key, "amount": 2} for key in new_keys], ["high"] * len(new_keys)
    tenants.learn_batches(service, [*tenants.generate_drifting_batches(), new_batch])
    page.goto(service.url)

    expect(page.locator("#headline")).to_have_text("15 keys have a model. 1 is drifting.")
    expect(page.locator("#worst-keys .name")).to_have_count(3)
    expect(page.locator("#worst-keys .name").first).to_have_text("bolt")
    expect(page.locator("#drifting-keys .name")).to_have_text(["bolt"])
    expect(page.locator("#delegating-keys .name")).to_have_count(10)
    expect(page.locator("#delegating-keys .name").first).to_contain_text("<b>new")
    expect(page.locator("#graph")).to_be_hidden()
    assert_readable(page, "keys")

    metrics = service.get_metrics()
    assert (metrics["liquid_keys"], metrics["liquid_drifting_keys"], metrics["liquid_model_rows"]) == (15, 1, 852)
    assert sum("key=" in name for name in metrics) == 3 + 1 + 10
    assert 0 < metrics["liquid_key_drift_age_rows{key=bolt}"] <= 120
