"""Validate labels, and decide which labels are missing and which denote the same class."""

import numbers
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sized
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from .hashing import canonicalize_category
from .literals import ALL_MISSING_MARKERS, MISSING_MARKERS, NUMERIC_MISSING_MARKERS, casefold_text, normalize_text

_match_numeric_label = re.compile(r"[-+]?(0|[1-9]\d{0,17})([.,]\d+)?([eE][-+]?\d\d?)?", re.ASCII).fullmatch


def validate_labels(rows: Sized, y: Any) -> list[Any]:
    """Convert `y` to a list, and check that it has one label for each of `rows`."""
    labels = _convert_to_list(y)
    if len(rows) != len(labels):
        raise InputError(f"X has {len(rows)} rows but y has {len(labels)} labels")
    return labels


def _convert_to_list(y: Any) -> list[Any]:
    if type(y) is list:
        return y
    if getattr(y, "ndim", 1) == 1:
        if isinstance(y, np.ndarray) and y.dtype.kind in "mM":  # `tolist` may convert these to integers
            return list(pd.Series(y))
        for method_name in ("tolist", "to_list", "to_pylist"):
            if hasattr(y, method_name):
                return list(getattr(y, method_name)())
        if isinstance(y, tuple | range):
            return list(y)
    raise InputError(f"y must be one label per row, as a series or a list, not {type(y).__name__}")


def require_valid_labels(labels: list[Any]) -> None:
    """Raise InputError if a label is unhashable, None or NaN."""
    for row_index, label in enumerate(labels):
        if type(label) in (int, str, bool):
            continue
        try:
            hash(label)
        except TypeError:
            raise InputError(
                f"the label in row {row_index} is a {type(label).__name__}: use a string or a number"
            ) from None
        if label is None or label is pd.NA or label != label:
            raise InputError(f"the label in row {row_index} is missing")


def is_missing_label(label: str, classes_are_numeric: bool = False) -> bool:
    """Whether `label` is a missing marker. Markers such as "NA" and "-" count only if `classes_are_numeric`."""
    return casefold_text(label) in (ALL_MISSING_MARKERS if classes_are_numeric else MISSING_MARKERS)


def are_classes_numeric(classes: list[Any]) -> bool:
    """Whether at most half of `classes` are strings, and all of those are in `NUMERIC_MISSING_MARKERS`."""
    strings = [label for label in classes if isinstance(label, str)]
    return 2 * len(strings) <= len(classes) and all(casefold_text(text) in NUMERIC_MISSING_MARKERS for text in strings)


def normalize_label(label: Any) -> Any:
    return normalize_text(label) if type(label) is str else label


def canonicalize_label(label: Any) -> Hashable:
    """Return a key that is equal for all literals of one class, such as " Late" and "late", or "1" and 1."""
    return canonicalize_category(label) if isinstance(label, str | numbers.Real | np.bool_) else (label,)


def is_same_label(first: Any, second: Any) -> bool:
    return canonicalize_label(first) == canonicalize_label(second)


def find_most_common_literals(label_counts: Counter[Any]) -> dict[Hashable, Any]:
    """Map each canonical label to its most common literal, normalized. A tie goes to the first that was counted."""
    literals: dict[Hashable, Any] = {}
    for label, _ in label_counts.most_common():
        literals.setdefault(canonicalize_label(label), normalize_label(label))
    return literals


def parse_label_literals(literals: Iterable[str]) -> dict[str, Hashable]:
    """Map distinct unquoted labels to booleans, integers or floats, omitting missing markers.

    The result is empty unless all other labels are booleans or all are numbers.
    """
    texts = [text for text in literals if not is_missing_label(text, classes_are_numeric=True)]
    if all(casefold_text(text) in ("true", "false") for text in texts):
        return {text: casefold_text(text) == "true" for text in texts}
    if not all(map(_match_numeric_label, texts)):
        return {}
    floats = {text: float(text.replace(",", ".")) for text in texts}
    fractions = [number for number in floats.values() if not number.is_integer()]
    if not fractions and max(map(abs, floats.values())) < 1e18:
        return {text: int(text if text.lstrip("+-").isdigit() else floats[text]) for text in texts}
    if len(set(fractions)) < len(fractions):  # if both 1.1 and 1.10 occur, the labels are codes
        return {}
    return {**floats}
