"""The model and its scores must not depend on how each class's labels are delayed or batched."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from liquid_service.join.class_quotas import MIN_BURST
from liquid_stream import LiquidClassifier
from tests.service.payments import create_records, generate_payments, get_features
from tests.service.processor_harness import DAY, HOUR, MINUTE, ProcessorHarness
from tests.streams import train_in_batches

PAYMENTS = generate_payments(20_000, 20 * DAY)
PROBE = generate_payments(4000, 1, seed=1)
TIMES = PAYMENTS["time"].to_numpy()
IS_FRAUD = PAYMENTS["label"].to_numpy()
RNG = np.random.default_rng(0)
END_OF_DAY_TIMES = np.ceil(TIMES / DAY + 1e-9) * DAY
DAILY_FILE_TIMES = END_OF_DAY_TIMES + RNG.random(len(TIMES))  # in random order within each file
NEVER = np.nan
SAMPLED_TIMES = np.where(np.arange(len(TIMES)) % 2, TIMES, NEVER)
LOGNORMAL_DELAYS = RNG.lognormal(0, 0.7, len(TIMES))
DEFAULT_LABEL_SETTINGS = {"default_label": False, "label_after": "2d"}
# Each scenario is (label times of the positives, label times of the negatives, settings).
SCENARIOS = {
    "prompt positives, default label": (TIMES + 1, NEVER, DEFAULT_LABEL_SETTINGS),
    "daily file, default label": (DAILY_FILE_TIMES, NEVER, DEFAULT_LABEL_SETTINGS),
    "slow positives": (TIMES + 8 * DAY, TIMES + DAY, {}),
    "slow negatives": (TIMES + 1, TIMES + 2 * DAY, {}),
    "daily file of positives": (DAILY_FILE_TIMES, TIMES + MINUTE, {}),
    "daily file, newest first": (END_OF_DAY_TIMES + (END_OF_DAY_TIMES - TIMES) / DAY, TIMES + MINUTE, {}),
    "long tail, half unlabelled": (SAMPLED_TIMES + DAY * LOGNORMAL_DELAYS, SAMPLED_TIMES + HOUR * LOGNORMAL_DELAYS, {}),
}


def predict_fraud(model):
    return model.predict_proba_many(get_features(PROBE))[True].to_numpy()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rows_are_learned_as_if_in_event_order(scenario, tmp_path):
    positive_times, negative_times, settings = SCENARIOS[scenario]
    label_times = np.where(IS_FRAUD, positive_times, negative_times)
    records = create_records(PAYMENTS, label_times)
    harness = ProcessorHarness(tmp_path, **settings)
    learnable = PAYMENTS if "default_label" in settings else PAYMENTS[~np.isnan(label_times)]
    reference = LiquidClassifier(seed=0)
    daily_means = []
    for day in range(20):
        view = harness.send_records(record for record in records if day * DAY <= record[2] < (day + 1) * DAY)
        new_rows = learnable[reference.rows_learned : view.model.rows_learned]
        train_in_batches(reference, get_features(new_rows), new_rows["label"], 128)
        if reference.rows_learned > 1000:
            actual = predict_fraud(view.model)
            expected = predict_fraud(reference)
            daily_means.append((actual.mean(), expected.mean()))
    assert sum(prediction.prediction is True for prediction in harness.predictions) < 0.02 * len(PAYMENTS)
    assert view.counts["expired"] + view.counts["evicted"] == 0
    assert view.model.rows_learned > 6000

    fraud_counts = np.cumsum(harness.learned_labels)
    assert np.abs(fraud_counts - learnable["label"][: len(fraud_counts)].cumsum()).max() <= 0.05 * fraud_counts[-1]
    calibration_error, reference_error = np.abs(np.mean(daily_means, axis=0) / np.mean(harness.learned_labels) - 1)
    assert calibration_error < reference_error + 0.1
    assert roc_auc_score(PROBE["label"], actual) > roc_auc_score(PROBE["label"], expected) - 0.01
    assert view.model.drifts == ()


@pytest.mark.parametrize("settings", [{}, DEFAULT_LABEL_SETTINGS])
def test_prompt_labels_are_learned_promptly(settings, tmp_path):
    payments = PAYMENTS[:2000]
    view = ProcessorHarness(tmp_path, **settings).send_records(create_records(payments, payments["time"] + 1))
    assert view.model.rows_learned == 2000


def test_unlabelled_rows_do_not_delay_prompt_labels(tmp_path):
    label_times = np.where(np.arange(2000) % 10, TIMES[:2000] + 1, NEVER)
    view = ProcessorHarness(tmp_path).send_records(create_records(PAYMENTS[:2000], label_times))
    assert view.model.rows_learned >= 1795
    assert view.label_health.labelled_share == pytest.approx(0.9, abs=0.01)


def test_one_very_late_label_does_not_delay_learning(tmp_path):
    label_times = np.where(np.arange(8000) % 10, TIMES[:8000] + 1, NEVER)
    label_times[IS_FRAUD.argmax()] = 6 * DAY
    view = ProcessorHarness(tmp_path).send_records(create_records(PAYMENTS[:8000], label_times))
    assert view.counts["labelled"] <= 5


def test_file_of_overdue_positives_is_spread_among_other_rows(tmp_path):
    is_withheld = IS_FRAUD & (TIMES > 2 * DAY) & (TIMES < 8 * DAY)
    label_times = np.where(is_withheld, 11 * DAY, np.where(IS_FRAUD, TIMES + 1, NEVER))
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    view = harness.send_records(create_records(PAYMENTS, label_times))
    assert view.counts["corrected"] == is_withheld.sum() > 100
    assert np.convolve(harness.learned_labels, np.ones(500), "valid").max() <= 500 * 2 * IS_FRAUD.mean() + MIN_BURST
    assert sum(harness.learned_labels) > IS_FRAUD[:18_000].sum() - is_withheld.sum() / 2


def test_restarts_do_not_change_the_model(tmp_path):
    positive_times, negative_times, _ = SCENARIOS["long tail, half unlabelled"]
    records = create_records(PAYMENTS, np.where(IS_FRAUD, positive_times, negative_times))[:12_000]
    uninterrupted, restarted = (ProcessorHarness(tmp_path, max_waiting_bytes=1 << 20) for _ in range(2))
    uninterrupted.send_records(records)
    for start in range(0, len(records), 997):
        restarted.send_records(records[start : start + 997])
        restarted.restart()
    assert restarted.state.model.classifier.rows_learned > 1000
    assert restarted.state.model.classifier.to_bytes() == uninterrupted.state.model.classifier.to_bytes()
    assert restarted.state.counts == uninterrupted.state.counts


def test_full_buffer_learns_the_default_label_instead_of_dropping_rows(tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS, max_waiting_rows=500)
    view = harness.send_records(create_records(PAYMENTS[:3000], np.where(IS_FRAUD, TIMES + 1, NEVER)[:3000]))
    assert harness.learned_labels == IS_FRAUD[:2500].tolist()
    assert (view.counts["evicted"], view.counts["premature"]) == (0, 2500)


def test_positives_alone_are_not_learned_and_the_problem_names_default_label(tmp_path):
    label_times = np.where(IS_FRAUD, TIMES + 1, NEVER)
    label_times[0] = 1
    harness = ProcessorHarness(tmp_path)
    view = harness.send_records(create_records(PAYMENTS.assign(label=True)[:3000], label_times[:3000]))
    assert {prediction.prediction for prediction in harness.predictions} == {None}
    assert view.model.rows_learned == 0
    assert "default_label" in view.label_health.problems["one_class"]


def test_labels_that_stop_are_reported_and_a_daily_file_is_not(tmp_path):
    records = create_records(PAYMENTS, np.where(IS_FRAUD & (TIMES < 6 * DAY), DAILY_FILE_TIMES, NEVER))
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    problems = []
    for hour in range(0, 10 * 24, 6):
        view = harness.send_records(record for record in records if hour <= record[2] / HOUR < hour + 6)
        problems.append(list(view.label_health.problems))
    assert problems[:32] == [[]] * 32
    assert problems[-1] == ["stopped"]
    (delay,) = view.label_health.delays
    assert delay.label is True
    assert delay.median_seconds == pytest.approx(DAY / 2, rel=0.3)
    assert delay.p99_seconds == pytest.approx(DAY, rel=0.1)
