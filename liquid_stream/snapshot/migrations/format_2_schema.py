"""The schema's part of the migration from snapshot format 2 to format 3."""

import math

import numpy as np

from .records import State, zero_fields

_CLASS_BUCKETS = 8


def upgrade_schema(schema: State) -> None:
    """Add the state that format 2 lacked, with values that keep each stored column's reading."""
    _add_weight_statistics(schema["weight_normalizer"])
    _upgrade_columns(schema["columns"])
    # The detector monitors only the columns that appear later, so no stored number column becomes a category.
    schema["identifier_detector"] = {
        "candidates": zero_fields("feature first_row distinct_count has_identifier_name has_fraction"),
        "entries": zero_fields("value feature row_count"),
        "class_counts": np.zeros((0, _CLASS_BUCKETS), np.int32),
        "row_filter": np.zeros(0, np.uint8),
        "entry_count": 0,
        "row_count": 0,
        "next_test_row": 0,
    }


def _add_weight_statistics(weights: State) -> None:
    """Add the sum of the logarithms, as if all sample weights had been equal."""
    row_count = weights["row_count"]
    weights["total_log_weight"] = row_count * math.log(weights["total_weight"] / row_count) if row_count else 0.0


def _upgrade_columns(columns: State) -> None:
    """Append `is_dual` and `rounds_integers` to each column type. Format 2 hashed a large integer as a float."""
    for _, type_fields in columns["names"]:
        if type_fields:
            is_dual = False
            rounds_integers = type_fields[0] in ("category", "text")
            type_fields += [is_dual, rounds_integers]
    columns.update(empty_names=[], invalid_counts=[], truncated_counts=[])
