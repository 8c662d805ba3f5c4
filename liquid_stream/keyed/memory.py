"""Estimate the memory of a model from its arrays."""

from typing import Any

import numpy as np

from ..classifier import LiquidClassifier
from ..state import Stateful

BYTES_PER_COMPONENT = 1400
BYTES_PER_FEATURE = 200
"""The typical size of the Python objects of a component, with its array headers, and of a feature's name and index."""


def estimate_memory_bytes(classifier: LiquidClassifier) -> int:
    """Return the approximate memory of `classifier`, without its encoders and torch tensors."""
    total_bytes = BYTES_PER_FEATURE * len(classifier.features)
    visited_ids = set()
    pending_values: list[Any] = list(vars(classifier).values())
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, np.ndarray):
            total_bytes += value.nbytes
        elif isinstance(value, Stateful) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            total_bytes += BYTES_PER_COMPONENT
            pending_values += vars(value).values()
        elif isinstance(value, tuple | list) and value and isinstance(value[0], Stateful):
            pending_values += value
    return total_bytes
