"""A simulated stream of payments whose fraud depends on the amount alone."""

import numpy as np
import pandas as pd
from scipy.special import expit


def generate_payments(row_count, duration_seconds, seed=0):
    """Return payments, about 2% of them fraud. The irrelevant `app_version` changes after 60% of the rows."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(row_count)],
            "time": np.linspace(0, duration_seconds, row_count).round(3),
            "amount": np.exp(4 + risk / 2).round(2),
            "app_version": np.where(np.arange(row_count) < 0.6 * row_count, "old", "new"),
            "label": rng.random(row_count) < expit(2 * risk - 5.5),
        }
    )


def get_features(payments):
    return payments[["amount", "app_version"]]


def create_records(payments, label_times):
    """Return (topic, value, time) in time order. A label whose time is NaN is never sent."""
    events = payments[["id", "amount", "app_version"]].to_dict("records")
    labels = payments[["id", "label"]].to_dict("records")
    records = [("events", event, time) for event, time in zip(events, payments["time"], strict=True)]
    records += [("labels", label, time) for label, time in zip(labels, label_times, strict=True) if not np.isnan(time)]
    return sorted(records, key=lambda record: record[2])


def get_fraud_probability(labels, probabilities):
    return dict(zip(labels, probabilities, strict=True)).get(True, 0.0)
