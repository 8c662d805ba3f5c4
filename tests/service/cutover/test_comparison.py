"""The score log, the confidence interval and the positions of a promotion, without a broker."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from liquid_service.checkpoints.promotion import ChampionBehindError, check_challenger_position
from liquid_service.errors import RejectedError
from liquid_service.join.segment import StoredRow
from liquid_service.join.watermark import Watermark
from liquid_service.settings import Settings
from liquid_service.state import score_log
from liquid_service.state.comparison import compare_scores, compute_mean_interval
from liquid_service.state.log_state import LogState
from liquid_service.state.score_log import SavedScores, ScoreLog


def create_scores(offsets, y, true_probabilities, saved=None):
    scores = ScoreLog(saved)
    sources = [StoredRow(partition_key="events:0", offset=offset) for offset in offsets]
    scores.add_rows(sources, y, y, np.array(true_probabilities, float))
    return scores


def compare_probabilities(y, champion, challenger):
    logs = (create_scores(range(len(y)), y, probabilities) for probabilities in (champion, challenger))
    return compare_scores(*(log.list_scores() for log in logs), max_rows=len(y))


@pytest.mark.parametrize("autocorrelation", [0, 0.95])
def test_interval_covers_the_mean_of_an_autoregressive_series_in_95_percent_of_cases(autocorrelation):
    series = lfilter([1], [1, -autocorrelation], np.random.default_rng(0).normal(size=(1000, 4000)))
    coverage = np.mean([low <= 0 <= high for low, high in map(compute_mean_interval, series)])
    assert coverage == pytest.approx(0.95, abs=0.025)


def test_small_paired_difference_is_detected_despite_a_large_variance_between_rows():
    probabilities = np.random.default_rng(0).uniform(0.05, 0.9, 1000)
    comparison = compare_probabilities([0, 1] * 500, probabilities, 1.01 * probabilities)
    assert comparison.conclusion == "challenger_better"
    assert comparison.log_loss.difference == pytest.approx(-np.log(1.01), abs=1e-4)


@pytest.mark.parametrize(
    ("y", "challenger_probability", "expected_reason"),
    [
        ([0, 1] * 500, 0.5, "includes 0"),
        ([0, 1] * 249, 0.9, "500 common rows, and there are 498"),
        ([1] * 49 + [0] * 951, 0.9, "outside the most frequent class, and there are 49"),
        ([0, 1] * 500, np.nan, "no row in common"),
    ],
)
def test_insufficient_evidence_is_reported_with_its_reason(y, challenger_probability, expected_reason):
    comparison = compare_probabilities(y, [0.5] * len(y), [challenger_probability] * len(y))
    assert comparison.conclusion == "insufficient_evidence"
    assert expected_reason in comparison.reason


def test_rows_are_not_paired_if_their_labels_differ_or_their_record_is_partly_scored():
    champion = create_scores([0, 1, 2, 2, 3, 4], ["ant"] * 4 + ["Ant", "ant"], [0.5] * 6)
    inherited = SavedScores(start_offsets={"events:0": 1})
    challenger = create_scores([0, 1, 2, 3, 4], ["ant", "bee", "ant", "ant", "ant"], [0.5] * 5, inherited)
    assert [row.offset for row in champion.list_scores() if row in challenger.list_scores()] == [3, 4]


@given(st.lists(st.tuples(st.integers(0, 2**62), st.sampled_from([True, 2, "a"]), st.floats(0, 1)), max_size=30))
def test_saved_score_log_has_the_newest_rows(rows):
    offsets, y, probabilities = zip(*rows, strict=True) if rows else ((), (), ())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(score_log, "MAX_SCORED_ROWS", 10)
        scores = ScoreLog(create_scores(offsets, y, probabilities).export_state()).list_scores()
    assert [row.offset for row in scores] == list(offsets[-10:])
    expected_losses = -np.log(np.maximum(probabilities[-10:], 1e-6))
    assert [score.log_loss for score in scores.values()] == pytest.approx(expected_losses, rel=1e-3, abs=1e-7)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20), st.sets(st.integers(0, 30))), max_size=5))
def test_no_sequence_of_replays_publishes_a_record_twice_or_never(replays):
    log = LogState(offsets={"events:0": 0})
    published_offsets = []
    for record_count, rewind_count, lookahead_distances in [*replays, (200, 0, set())]:
        start = log.offsets["events:0"]
        stop = log.offsets["events:0"] = start + record_count
        lookahead_offsets = [stop + distance for distance in lookahead_distances]
        offsets = [*range(start, stop), *lookahead_offsets]
        published_offsets += [offset for offset in offsets if log.should_publish("events:0", offset)]
        rewound = LogState(offsets={"events:0": max(stop - rewind_count, 0)})
        log = rewound.continue_publishing(log, {("events:0", offset) for offset in lookahead_offsets})
    assert sorted(published_offsets) == list(range(log.offsets["events:0"]))


def test_challenger_must_be_neither_ahead_of_the_published_predictions_nor_far_behind():
    settings = Settings(kafka="127.0.0.1:1", topic="events", label_field="y", predictions_topic="scores")
    champion = LogState("events-lessons", offsets={"events:0": 20_000}, watermark=Watermark(1000))

    def check_position(offset, event_time):
        challenger = LogState("events-lessons", offsets={"events:0": offset}, watermark=Watermark(event_time))
        check_challenger_position(champion, challenger, "other", settings)

    for offset, event_time in (20_000, 1000), (0, 900), (19_000, 0):
        check_position(offset, event_time)
    with pytest.raises(ChampionBehindError):
        check_position(20_001, 1000)
    with pytest.raises(RejectedError, match="20000 records behind"):
        check_position(0, 0)
