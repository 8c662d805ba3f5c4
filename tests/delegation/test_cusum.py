import numpy as np
import pytest

from liquid_stream.delegation.drift.cusum import CusumDetector


def count_drifts(error_mask, y):
    detector = CusumDetector()
    drift_count = 0
    for start in range(0, len(y), 100):
        rows = slice(start, start + 100)
        _, is_drift = detector.detect_drift(error_mask[rows].copy(), np.zeros(100, bool), y[rows].copy(), 2)
        if is_drift:
            drift_count += 1
            detector.reset_statistics()
    return drift_count


@pytest.mark.parametrize("positive_rate", [0.02, 0.05, 0.1, 0.2])
def test_rare_class_that_is_always_missed_raises_no_drift(positive_rate):
    labels = (np.random.default_rng(0).random((200, 5000)) < positive_rate).astype(np.int64)
    assert sum(count_drifts(y == 1, y) for y in labels) <= 2


def test_errors_in_the_frequent_class_raise_a_drift_beside_a_rare_one():
    rng = np.random.default_rng(0)
    y = (rng.random(5200) < 0.05).astype(np.int64)
    is_new_error = (np.arange(len(y)) >= 5000) & (rng.random(len(y)) < 0.3)
    assert count_drifts((y == 1) | is_new_error, y) == 1
