"""Window aggregates and label delays in `evaluate` and `predict`."""

import json

import pandas as pd
import pytest

from liquid_service.cli import main
from liquid_stream import LiquidClassifier, WindowAggregates
from liquid_stream.datasets import generate_card_payments
from liquid_stream.evaluation.entity_detector import EntityDetector
from liquid_stream.evaluation.label_delay import LabelQueue, TimeDelay

PAYMENTS = generate_card_payments(day_count=5).drop(columns="payment_id")
EVALUATE_COMMAND = "evaluate past.csv --label is_fraud --forest-rows 0 --batch-size 200"


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PAYMENTS[:1600].to_csv("past.csv", index=False)
    PAYMENTS[1600:].to_csv("next.csv", index=False)

    def run_command(command_line, expected_code=0):
        exit_code = main(command_line.split())
        captured = capsys.readouterr()
        assert exit_code == expected_code, captured.err
        return captured

    return run_command


def test_evaluate_and_predict_equal_the_library(run_cli):
    flags = "--entities Card_ID,merchant_id --time-field created_at --label-delay 1d --save model.liquid --json"
    summary, *_ = json.loads(run_cli(f"{EVALUATE_COMMAND} {flags}").out)["models"]
    assert summary["label_delay_seconds"] == 86_400
    assert (
        "later events" not in run_cli("predict next.csv --snapshot model.liquid --probabilities --output out.csv").err
    )

    events = PAYMENTS.drop(columns="is_fraud")
    aggregates = WindowAggregates(["card_id", "merchant_id"], "created_at")
    model = LiquidClassifier(seed=0, columns=LiquidClassifier.load("model.liquid").columns)
    pending = []

    def learn_batch(features):
        aggregates.add_labels(features, PAYMENTS["is_fraud"][features.index])
        model.learn_many(features, PAYMENTS["is_fraud"][features.index])

    for start in range(0, 1600, 200):
        while pending and pending[0]["created_at"].max() + pd.Timedelta(days=1) <= events["created_at"][start]:
            learn_batch(pending.pop(0))
        pending.append(aggregates.add_events(events[start : start + 200]))
    for features in pending:
        learn_batch(features)
    expected = model.predict_proba_many(aggregates.add_events(events[1600:]))[True]
    assert pd.read_csv("out.csv")["p(True)"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert "see later events" in run_cli("predict past.csv --snapshot model.liquid --output out.csv").err


def test_evaluate_suggests_entities_and_reports_the_delay(run_cli):
    output = run_cli(f"{EVALUATE_COMMAND} --time-field created_at --label-delay 12h").out
    assert "try --entities card_id,merchant_id --time-field created_at\n" in output
    assert "A label delay of 12h changes" in output


@pytest.mark.parametrize(
    "X",
    [PAYMENTS.sample(frac=1, random_state=0), PAYMENTS.assign(card_id=PAYMENTS.index, merchant_id="m")],
    ids=["shuffled", "no id recurs"],
)
def test_no_entities_are_suggested(X):
    kinds = {"created_at": "date", "card_id": "category", "merchant_id": "category", "channel": "category"}
    detector = EntityDetector(kinds)
    list(detector.observe_batches([(X, X["is_fraud"])]))
    assert detector.find_entities() is None


def test_timestamp_in_the_future_does_not_block_later_labels():
    queue = LabelQueue(TimeDelay(20, "time"))
    released = []
    for index, times in enumerate([[0, 1e9], [10, 15], [20, 25], [30, 35], [40, 45]]):
        X = pd.DataFrame({"time": times})
        queue.advance_time(X)
        released.append([y[0] for _, y in queue.pop_batches()])
        queue.add_batch(X, [index, index])
    assert released == [[], [], [], [], [0, 1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--entities card_id", "--time-field goes with"),
        ("--label-delay 7d", "--time-field goes with"),
        ("--windows 1d", "need --entities"),
        ("--time-field created_at --label-delay soon", "such as 90s"),
        ("--entities card --time-field created_at", "'card' is not among the file's features"),
        ("--entities card_id --time-field channel", "the time_field 'channel' is"),
        ("--entities card_id --time-field created_at --context channel", "cannot be combined with --context"),
    ],
)
def test_invalid_option_is_named(run_cli, flags, message):
    assert message in run_cli(f"{EVALUATE_COMMAND} {flags}", expected_code=1).err
