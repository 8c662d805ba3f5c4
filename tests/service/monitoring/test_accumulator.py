from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.monitoring.accumulator import MAX_CLASSES, MetricAccumulator
from liquid_service.monitoring.history import MAX_INTERVAL_SECONDS, MAX_POINTS, MetricHistory
from liquid_service.monitoring.recent_rows import ACCURACY_WINDOW_ROWS, RecentRows, SavedRecentRows
from liquid_stream.probability_scores import select_scalar_scores

deterministic_examples = settings(derandomize=True, deadline=None, max_examples=30)


def create_expert_shares(row_count, voter=0, voter_count=3):
    """Return shares of shape (row_count, voter_count) in which `voter` is the only expert."""
    return np.eye(voter_count)[[voter] * row_count]


@deterministic_examples
@given(st.lists(st.tuples(st.integers(1, 700), st.integers(0, 2), st.booleans()), min_size=1, max_size=8), st.randoms())
def test_totals_are_independent_of_batching_and_intermediate_reads(batches, random):
    accumulator = MetricAccumulator()
    label_pairs = []
    voter_row_counts = Counter()
    rng = np.random.default_rng(random.getrandbits(32))
    for row_count, voter, should_read in batches:
        y_true, y_pred = rng.choice(["a", "b", "c"], (2, row_count)).tolist()
        expert_shares = create_expert_shares(row_count, voter)
        accumulator.record_scored_rows(y_true, y_pred, expert_shares, [voter], np.ones(row_count))
        label_pairs += zip(y_true, y_pred, strict=True)
        voter_row_counts[voter] += row_count
        if should_read:
            accumulator.get_totals()

    totals = accumulator.get_totals()
    assert totals.scored_counts == Counter(label for label, _ in label_pairs)
    assert +Counter(totals.correct_counts) == Counter(label for label, prediction in label_pairs if label == prediction)
    assert totals.student_row_counts == +Counter(totals.expert_share_sums) == voter_row_counts
    recent_pairs = label_pairs[-ACCURACY_WINDOW_ROWS:]
    majority_count = max(Counter(label for label, _ in recent_pairs).values())
    assert totals.accuracy == sum(label == prediction for label, prediction in recent_pairs) / len(recent_pairs)
    assert totals.baseline_accuracy == majority_count / len(recent_pairs)


def test_classes_over_the_limit_share_one_key_and_are_scored_by_exact_label():
    accumulator = MetricAccumulator()
    y_true = list(range(MAX_CLASSES + 50))
    y_pred = [*y_true[:-10], *y_true[-11:-1]]
    accumulator.record_scored_rows(y_true, y_pred, create_expert_shares(len(y_true)), [0], np.ones(len(y_true)))
    totals = accumulator.get_totals()
    assert len(totals.scored_counts) == MAX_CLASSES + 1
    assert totals.scored_counts["(other)"] == 50
    assert totals.correct_counts["(other)"] == 40


def test_novelty_buckets_include_their_upper_bound_and_skip_nan():
    accumulator = MetricAccumulator()
    accumulator.record_predictions(create_expert_shares(5), np.array([0.0, 0.1, 0.5, 1.0, np.nan]))
    totals = accumulator.get_totals()
    assert totals.novelty_counts == [2, 0, 1, 0, 0, 1]
    assert totals.novelty_sum == 1.6
    assert totals.predicted_row_count == 5


def test_voter_count_can_change_between_batches():
    accumulator = MetricAccumulator()
    accumulator.record_predictions(create_expert_shares(2, voter=1, voter_count=2), np.zeros(2))
    accumulator.record_predictions(create_expert_shares(3, voter=3, voter_count=4), np.zeros(3))
    assert accumulator.get_totals().expert_share_sums == {0: 0, 1: 2, 2: 0, 3: 3}


def test_concurrent_recording_loses_no_rows():
    accumulator = MetricAccumulator()

    def record_rows(voter):
        for step in range(2000):
            accumulator.record_predictions(create_expert_shares(1, voter), np.zeros(1))
            if step % 100 == 0:
                accumulator.get_totals()

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(record_rows, range(3)))
    assert accumulator.get_totals().expert_share_sums == {0: 2000, 1: 2000, 2: 2000}


@deterministic_examples
@given(st.lists(st.tuples(st.integers(1, 300), st.sampled_from([0.25, 0.3, 1.0])), min_size=1, max_size=6))
def test_history_downsampling_preserves_row_counts(segments):
    accumulator = MetricAccumulator()
    now = 0.0
    history = MetricHistory(now, accumulator.get_totals())
    for sample_count, interval_seconds in segments:
        for _ in range(sample_count):
            accumulator.record_predictions(create_expert_shares(1), np.zeros(1))
            now += interval_seconds
            history.add_sample(now, accumulator.get_totals(), {})
    points = history.to_dict(voter_count=3)["points"]
    assert len(points) <= MAX_POINTS
    assert sum(point["predicted"] for point in points) == sum(sample_count for sample_count, _ in segments)
    assert (points[0]["start"], points[-1]["time"]) == (0, now)


def test_history_drops_old_points_at_max_interval_and_ignores_idle_time():
    accumulator = MetricAccumulator()
    history = MetricHistory(0, accumulator.get_totals())
    for step in range(1, 10 * MAX_POINTS):
        accumulator.record_predictions(create_expert_shares(1), np.full(1, 0.5))
        history.add_sample(step * MAX_INTERVAL_SECONDS, accumulator.get_totals(), {})
    before_idle = history.to_dict(voter_count=3)
    history.add_sample(1e9, accumulator.get_totals(), {})
    assert history.to_dict(voter_count=3) == before_idle
    assert len(before_idle["points"]) == MAX_POINTS
    assert before_idle["points"][0]["start"] > 0
    assert before_idle["points"][-1]["novelty"] == pytest.approx(0.5)


def test_rate_excludes_preceding_idle_time():
    accumulator = MetricAccumulator()
    history = MetricHistory(0, accumulator.get_totals())
    for step in range(12):
        now = 100 + step / 4
        accumulator.record_predictions(create_expert_shares(125), np.zeros(125))
        history.add_sample(now, accumulator.get_totals(), {})
        assert history.compute_rate("predicted", now) == (None if step == 0 else 500)
    assert history.compute_rate("predicted", 110) == 0


@pytest.mark.parametrize(
    ("positive_period", "min_rows", "max_rows"), [(2, 998, 1600), (200, 19_800, 21_100), (10**6, 100_000, 101_000)]
)
def test_probability_window_grows_for_a_rare_class_and_stays_bounded(positive_period, min_rows, max_rows):
    accumulator = MetricAccumulator()
    for start in range(0, 150_000, 256):
        y = (np.arange(start, start + 256) % positive_period == 0).tolist()
        accumulator.record_scored_rows(y, y, create_expert_shares(256), [0], np.full(256, 0.9))
    assert min_rows <= accumulator.get_totals().probability_scores.class_counts.total() <= max_rows


def restart_accumulator(accumulator):
    saved_rows = msgspec.json.decode(msgspec.json.encode(accumulator.export_recent_rows()), type=SavedRecentRows)
    restarted = MetricAccumulator()
    restarted.replace_recent_rows(RecentRows.from_saved(saved_rows))
    return restarted


@deterministic_examples
@given(st.lists(st.sampled_from([False, 2, 2.5, "2", "\ud800"]), min_size=1, unique=True), st.integers(0, 12))
def test_saved_rows_give_the_same_scores(labels, batch_count):
    rng = np.random.default_rng(batch_count)
    accumulator = MetricAccumulator()
    for _ in range(batch_count):
        y_true = [labels[index] for index in rng.integers(len(labels), size=300)]
        y_pred = [None, *y_true[:-1]]
        accumulator.record_scored_rows(y_true, y_pred, create_expert_shares(300), [0], rng.random(300))
    expected = accumulator.get_totals()
    actual = restart_accumulator(accumulator).get_totals()
    assert actual.recent_class_counts == expected.recent_class_counts
    actual_scores = select_scalar_scores(actual.probability_scores.compute_scores())
    assert actual_scores == pytest.approx(select_scalar_scores(expected.probability_scores.compute_scores()))


def test_saved_rows_expire_although_restarts_are_more_frequent_than_the_window():
    accumulator = MetricAccumulator()
    y = [False, True] * 100
    for probability in [0.1] * 10 + [0.9] * 10:
        accumulator.record_scored_rows(y, y, create_expert_shares(200), [0], np.full(200, probability))
        accumulator = restart_accumulator(accumulator)
    assert accumulator.get_totals().probability_scores.compute_scores()["log_loss"] == pytest.approx(-np.log(0.9))
