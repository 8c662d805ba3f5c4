import re

import pytest

from liquid_service.cli import main
from liquid_service.commands._demo_digits import BATCH_ROWS, create_scenario
from liquid_stream import LiquidClassifier


def test_digits_demo_reports_students_and_single_net_forgetting(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LIQUID_STATE_DIR", str(tmp_path / "real-model"))
    monkeypatch.setenv("LIQUID_TEACH_TOKEN", "of-a-real-service")
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--rate", "1e6"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Live page: http://127\.0\.0\.1:\d+/", output)
    students = re.findall(r"learning: voter (\d)", output)
    assert len(set(students)) == 5
    assert students[-1] == students[0]
    assert re.search(rf"voter {students[1]}: .*of digit 2, .*of digit 3", output)
    ensemble_accuracy, single_net_accuracy = map(int, re.search(r"digits 0 to 9\D+(\d+)%\D+(\d+)%", output).groups())
    assert ensemble_accuracy >= 95
    assert single_net_accuracy <= 50
    assert list(tmp_path.iterdir()) == []


def test_payments_demo_reports_drift_reason_and_shifted_column(capsys):
    assert main(["demo", "payments", "--rate", "1e6"]) == 0
    output = capsys.readouterr().out
    fraud_percent, roc_auc = map(
        float, re.search(r"ordinary days: ([\d.]+)% fraud, ROC AUC ([\d.]+),", output).groups()
    )
    assert fraud_percent < 3
    assert roc_auc > 0.95
    assert re.search(r"card testing: .*\n.*What changed: channel: other values; count.*: higher", output)
    (drift_row,) = re.findall(r"A drift at row ([\d,]+)", output)
    first_card_test_row = 9692
    assert abs(int(drift_row.replace(",", "")) - first_card_test_row) < 32
    assert re.search(r"\+\d+\.\d  .* by (card|merchant)_id, \d", output)
    assert "The unlabelled rows show the shift. amount: higher" in output


@pytest.mark.parametrize("option", ["--port=70000", "--port=-1", "--rate=0"])
def test_invalid_option_is_named_in_error(option, capsys):
    with pytest.raises(SystemExit) as exit_info:
        raise SystemExit(main(["demo", option]))
    assert exit_info.value.code != 0
    assert option.partition("=")[0] in capsys.readouterr().err


def test_digits_demo_has_low_novelty_after_the_recalled_drift():
    scenario = create_scenario()
    model = LiquidClassifier(seed=0)
    for X, y in scenario.batches(BATCH_ROWS):
        model.learn_many(X, y)
    assert model.drifts[-1].kind == "recalled"
    assert model.explain_many(scenario.mixed_test().X).novelty.mean() < 0.25
