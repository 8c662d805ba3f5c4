"""The features equal those that are computed from the whole history, by their definitions."""

import math
import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream import WindowAggregates

ENTITIES = {"card": ["card"], "card+shop": ["card", "shop"]}
WINDOWS = {"20s": 20, "1m": 60, "5m": 300}
GUARD_SECONDS = 10


@st.composite
def draw_operations(draw):
    """Return ("event", row) and ("label", row, label) tuples. Up to three of four events are late."""
    operations = []
    events = []
    clock = 0
    for index in range(draw(st.integers(1, 30))):
        clock += draw(st.sampled_from([0, 1, 7, 90]))
        event = {
            "time": clock - (draw(st.sampled_from([0, 0, 3, 200])) if index % 4 else 0),
            "card": draw(st.sampled_from(["a", "A", 7, None])),
            "shop": draw(st.sampled_from(["s", "t"])),
            "amount": draw(st.sampled_from([None, 1, 2.5, 400.0])),
        }
        events.append(event)
        operations.append(("event", event))
        if label := draw(st.sampled_from([None, None, "fraud", "no", "dispute"])):
            operations.append(("label", draw(st.sampled_from(events)), label))
    return operations


def create_aggregates():
    return WindowAggregates(["card", ("card", "shop")], "time", windows=list(WINDOWS))


def apply_operations(operations, batch_size, convert_batch=list):
    """Return the features of each event without missing values, from batches of consecutive events."""
    aggregates = create_aggregates()
    results = []
    batch = []
    for index, (kind, row, *label) in enumerate(operations):
        if kind == "label":
            aggregates.add_labels([row], label)
            continue
        batch.append(row)
        if len(batch) == batch_size or index + 1 == len(operations) or operations[index + 1][0] == "label":
            output = aggregates.add_events(convert_batch(batch))
            results += output if isinstance(output, list) else output.to_dict("records")
            batch = []
    return [{name: value for name, value in row.items() if " by " in name and value == value} for row in results]


def sum_decayed(timed_values, now, window):
    return sum(value * math.exp((time - now) / window) for time, value in timed_values)


def compute_event_features(event, history, entity):
    now = max(row["time"] for row in [event, *history])
    features = {}
    for name, window in WINDOWS.items():
        features[f"count by {entity}, {name}"] = sum_decayed([(row["time"], 1) for row in history], now, window)
    if history:
        features[f"seconds since the last event by {entity}"] = now - max(row["time"] for row in history)
    amounts = [(row["time"], row["amount"]) for row in history if row["amount"] is not None]
    if not amounts:
        return features
    weights = [math.exp((time - now) / 300) - 0.999 * math.exp((time - now) / GUARD_SECONDS) for time, _ in amounts]
    mean = np.average([amount for _, amount in amounts], weights=weights)
    features[f"mean(amount) by {entity}, 5m"] = mean
    if event["amount"] is not None:
        features[f"amount / mean(amount) by {entity}, 5m"] = event["amount"] / mean
        features[f"log(amount / mean(amount)) by {entity}, 5m"] = math.log(event["amount"] / mean)
    for name in "20s", "1m":
        total = sum_decayed(amounts, now, WINDOWS[name])
        count = sum_decayed([(time, 1) for time, _ in amounts], now, WINDOWS[name])
        features[f"mean(amount) by {entity}, {name} / mean(amount), 5m"] = (total + mean) / (count + 1) / mean
        if event["amount"] is not None:
            features[f"sum(amount) by {entity}, {name} / mean(amount), 5m"] = (total + event["amount"]) / mean
    return features


def compute_label_features(entity_labels, all_labels, entity):
    label_time = statistics.median_low([row["time"] for row, _ in all_labels[-31:]] or [0])
    now = max([label_time, *(row["time"] for row, _ in entity_labels)])
    all_times = [(row["time"], 1) for row, _ in entity_labels]
    features = {f"count(labels) by {entity}, 5m": sum_decayed(all_times, now, 300)}
    for class_name in {label for _, label in all_labels} - {"no"}:
        for name, window in WINDOWS.items():
            count = sum_decayed([(row["time"], label == class_name) for row, label in entity_labels], now, window)
            features[f"count(label={class_name}) by {entity}, {name}"] = count
            features[f"rate(label={class_name}) by {entity}, {name}"] = count / (
                sum_decayed(all_times, now, window) + 1
            )
    return features


def compute_reference(operations):
    events = []
    labels = []
    for kind, event, *label in operations:
        if kind == "label":
            labels.append((event, *label))
            continue
        features = {}
        for entity, columns in ENTITIES.items() if event["card"] is not None else ():
            key = [event[column] for column in columns]
            history = [row for row in events if [row[column] for column in columns] == key]
            entity_labels = [(row, label) for row, label in labels if [row[column] for column in columns] == key]
            features |= compute_event_features(event, history, entity)
            features |= compute_label_features(entity_labels, labels, entity)
        events.append(event)
        yield features


@given(draw_operations())
def test_features_match_the_reference(operations):
    for actual, expected in zip(apply_operations(operations, 5), compute_reference(operations), strict=True):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert actual[name] == pytest.approx(value, rel=1e-3, abs=1e-3 if name.startswith("log") else 1e-6), name


@given(draw_operations(), draw_operations(), st.data())
def test_changing_later_rows_and_labels_changes_no_earlier_feature(operations, other_operations, data):
    prefix = operations[: data.draw(st.integers(1, len(operations)))]
    event_count = sum(kind == "event" for kind, *_ in prefix)
    expected = apply_operations(operations, 100)[:event_count]
    assert apply_operations(prefix + other_operations, 100)[:event_count] == expected


@given(draw_operations(), st.integers(2, 8))
def test_features_depend_on_neither_the_batch_size_nor_the_container(operations, batch_size):
    assert apply_operations(operations, batch_size, pd.DataFrame) == apply_operations(operations, 1)
