"""Wrong timestamps, redeliveries, reused ids and corrections."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_service.join.watermark import LAG_RECORDS, Watermark
from tests.service.processor_harness import HOUR, MINUTE, ProcessorHarness

DEFAULT_LABEL_SETTINGS = {"default_label": False, "label_after": "30m"}


def create_event(row_id, seconds, amount=1, **fields):
    return "events", {"id": row_id, "amount": amount, **fields}, seconds


def create_label(row_id, seconds, label=True):
    return "labels", {"id": row_id, "label": label}, seconds


def advance_time(seconds):
    """Return enough empty records to advance the watermark to `seconds`."""
    return [("events", [], seconds)] * (LAG_RECORDS + 1)


@given(st.sets(st.integers(0, 99), max_size=LAG_RECORDS), st.sampled_from([0, 1, 1e6]))
def test_few_wrong_timestamps_move_the_watermark_by_at_most_as_many_records(wrong_indices, wrong_time):
    watermark = Watermark()
    for index in range(100):
        watermark.observe_record(wrong_time if index in wrong_indices else 1000 + index)
        assert watermark.time <= 1000 + index
    assert watermark.time >= 1099 - 2 * LAG_RECORDS


def test_future_timestamp_neither_defaults_nor_blocks_rows(tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    events = [create_event(index, 50 * MINUTE if index == 10 else index) for index in range(20)]
    assert harness.send_records([*events, create_label(3, 60)]).counts["defaulted"] == 0
    harness.send_records(advance_time(32 * MINUTE))
    assert harness.learned_labels == [index == 3 for index in range(20)]


def test_rows_after_an_idle_period_wait_their_full_time(tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    events = [create_event(index, index if index < 10 else index + 5 * HOUR) for index in range(20)]
    assert harness.send_records(events).counts["defaulted"] == 10


def test_label_after_the_default_is_a_correction_and_is_learned_once(tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    harness.send_records([*advance_time(0), create_event("a", 0), *advance_time(0), *advance_time(HOUR)])
    counts = harness.send_records([create_label("a", HOUR), create_label("a", HOUR)]).counts
    assert (harness.learned_labels, counts["corrected"], counts["duplicate"]) == ([False, True], 1, 1)


def test_correction_before_maturity_replaces_the_label(tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    harness.send_records(
        [create_event("a", 0), create_event("b", 0), create_label("b", 1), create_label("b", 2, False)]
    )
    assert harness.send_records(advance_time(3) + advance_time(HOUR)).counts["corrected"] == 1
    assert harness.learned_labels == [False, False]


def test_correction_of_a_learned_label_is_learned(tmp_path):
    harness = ProcessorHarness(tmp_path)
    harness.send_records([create_event("a", 0), create_label("a", 1, False), create_label("a", HOUR)])
    assert harness.send_records(advance_time(2 * HOUR)).counts["corrected"] == 1
    assert harness.learned_labels == [False, True]


@pytest.mark.parametrize("is_label_early", [False, True])
def test_reused_id_is_joined_as_a_new_row(is_label_early, tmp_path):
    harness = ProcessorHarness(tmp_path, **DEFAULT_LABEL_SETTINGS)
    labels = [True, True, None, None, False, True, False]
    for index, label in enumerate(labels):
        now = index * HOUR
        label_records = [] if label is None else [create_label("same", now, label)]
        records = [create_event("same", now, amount=index), *label_records]
        # After a defaulted row, an early label cannot be distinguished from a correction of that row.
        is_ambiguous = index > 0 and labels[index - 1] is None
        ordered = records[::-1] if is_label_early and not is_ambiguous else records
        harness.send_records([*advance_time(now), *ordered, *advance_time(now), *advance_time(now + 40 * MINUTE)])
    assert harness.learned_labels == [bool(label) for label in labels]


@pytest.mark.parametrize("settings", [{}, DEFAULT_LABEL_SETTINGS])
def test_redelivered_records_are_learned_once(settings, tmp_path):
    records = [
        create_event("inline", 0, label=True),
        create_event("joined", 0),
        create_label("joined", 0, False),
        create_event("updated", 0, status="open"),
        create_event("updated", 0, status="closed", label=True),
    ]
    harness = ProcessorHarness(tmp_path, **settings)
    harness.send_records([*records, *records, *advance_time(HOUR)])
    harness.restart()
    counts = harness.send_records([*records, *advance_time(2 * HOUR), *advance_time(3 * HOUR)]).counts
    assert (harness.learned_labels, counts["duplicate"], counts["waiting"]) == ([True, False, True], 10, 0)


def test_rows_expire_only_when_a_limit_is_set(tmp_path):
    records = [*advance_time(0), create_event("a", 0), create_label("b", 0), *advance_time(0), *advance_time(1e8)]
    counts = ProcessorHarness(tmp_path).send_records(records).counts
    assert (counts["waiting"], counts["early"]) == (1, 1)
    counts = ProcessorHarness(tmp_path, max_waiting_seconds="7d").send_records(records).counts
    assert (counts["waiting"], counts["expired"], counts["unknown"]) == (0, 1, 1)
