"""The schema of snapshot format 1, which named a feature by each category's text and stored dates as numbers."""

import json
import re
import unicodedata
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .records import State, zero_fields

_TREND_FIELDS = "last high next_mark mark share low next_low_mark low_mark low_share changes due watched clock"
_MISSING_MARKERS = {"", "n/a", "nan", "null", "?", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_VOTES_FOR_FINAL_TYPE = 8
_SCALER_HORIZON_ROWS = 20_000
_MIN_DATE_MAGNITUDE = 1e6


def upgrade_schema(schema: State, scaler: State, row_count: int) -> State:
    """Return the schema in format 2, for a model that has learned `row_count` rows. `scaler` is already upgraded."""
    numeric_positions: dict[str, int] = {}
    category_positions: dict[str, dict[str, int]] = {}
    for position, feature in enumerate(schema["features"]):
        if isinstance(feature, list) and feature[0] == "category":
            category_positions.setdefault(_serialize_name(feature[1]), {})[feature[2]] = position
        else:
            numeric_positions[_serialize_name(feature)] = position

    feature_presence = _compute_presence(scaler)
    features = list(schema["features"])
    columns = []
    column_presence = []
    for name in numeric_positions | category_positions:
        presence = feature_presence[numeric_positions[name]] if name in numeric_positions else -1
        categories = category_positions.get(name, {})
        # Normalization would merge some of these categories, or turn them into missing values.
        is_exact = len({_normalize_category(text) for text in categories} - {None}) < len(categories)
        for text, position in categories.items():
            key = _hash_category(text if is_exact else _normalize_category(text))
            features[position] = {"part": [json.loads(name), "value", key]}
        column_type: Any = None
        if categories and (category_presence := feature_presence[list(categories.values())].sum()) > presence:
            column_type = ["category", "exact" if is_exact else "", None, None]
            presence = category_presence
        elif _may_be_date(scaler["map"], numeric_positions[name]):  # the next value casts the final vote
            column_type = ["number", "", None, {"number": _VOTES_FOR_FINAL_TYPE - 1}]
        columns.append([json.loads(name), column_type])
        column_presence.append(min(presence, 1) if scaler["rows"] else 1)

    # A model with scale=False has no statistics of any column.
    age = row_count if scaler["rows"] else min(row_count, _VOTES_FOR_FINAL_TYPE - 1)
    value_counts = np.round(age * np.array(column_presence, float))
    census = {"since": np.full(len(columns), row_count - age), "present": value_counts, "familiar": value_counts}
    trends = zero_fields(_TREND_FIELDS, len(features))
    trends["watched"][list(numeric_positions.values())] = True
    return {
        "columns": {"names": columns, "census": {"records": census, "rows": row_count}},
        "features": {"names": features, "trends": trends},
        "counts": {
            "slots": zero_fields("key seen weight", 8),
            "sums": np.zeros((8, 8), np.float32),
            "base": np.zeros(8, np.float32),
            "used": 0,
            "rows": 0,
        },
        "weights": {"total": float(row_count), "rows": row_count},
        "labels": {"values": schema["labels"], "leads": []},
    }


def _serialize_name(encoded_name: Any) -> str:
    """Return a column's encoded name as a dict key. A numpy scalar names the same column as its Python value."""
    is_numpy_scalar = isinstance(encoded_name, list) and encoded_name[0] == "numpy"
    return json.dumps(encoded_name[2] if is_numpy_scalar else encoded_name)


def _normalize_category(text: str) -> str | None:
    """Return the text that format 2 hashes for a category, or None for a missing value."""
    folded = unicodedata.normalize("NFKC", text).strip().casefold()
    if folded in _MISSING_MARKERS:
        return None
    folded = folded.removesuffix(".")
    if integer := re.fullmatch(r"(-?[0-9]+)\.0+", folded):
        return integer[1]
    if len(folded) > 2 or folded in ("no", "ok"):
        return {"true": "1", "false": "0"}.get(folded, folded)
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def _hash_category(text: str | None) -> int:
    """Return format 2's key for a normalized category: an odd 64-bit hash, or 0 for an empty one."""
    if not text:
        return 0
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


def _compute_presence(scaler: State) -> NDArray[Any]:
    """Return the fraction of recent rows that had a value for each feature."""
    statistics = scaler["statistics"]
    decayed_counts = statistics["present"] * np.exp((statistics["seen_at"] - scaler["rows"]) / _SCALER_HORIZON_ROWS)
    decayed_row_count = _SCALER_HORIZON_ROWS * -np.expm1(-max(scaler["rows"], 1) / _SCALER_HORIZON_ROWS)
    return np.asarray(decayed_counts / decayed_row_count)


def _may_be_date(scale_map: State, position: int) -> bool:
    origin, gain, knee = (scale_map[name][position] for name in ("origin", "gain", "knee"))
    return bool(max(abs(origin), knee, 1 / gain if gain else 0) > _MIN_DATE_MAGNITUDE)
