"""Upgrade the service's part of a snapshot from each released format to the next.

A migration modifies JSON data in place, and imports nothing else of the service.
"""

import base64
import json
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import suppress
from typing import Any

_ENTRY_DEFAULTS: dict[str, Any] = {
    "id": "",
    "time": 0.0,
    "label": None,
    "row": "",
    "weight": None,
    "observe": False,
    "silent": True,
    "chances": [],
}
"""The fields of an entry of format 2, in their order."""
_HISTORY_KEY_RENAMES = {"writer": "writer_id", "step": "interval_seconds", "figures": "recent_scores"}
"""From format 2 to format 3."""

# Row states of format 3.
_WAITING = 1
_BYPASSED = 2
_LEARNED = 5
_EARLY = 7


def _upgrade_format_1(state: dict[str, Any]) -> None:
    """Format 1 stored the waiting rows and the joined ids as two lists. Format 2 has three stores of one segment."""
    rows, joined_ids = json.loads(zstd.decompress(base64.b64decode(state["waiting"])))
    row_entries = [[id_, time, label, _encode_base64(row.encode())] for id_, time, label, row in rows]
    stores: list[list[Any]] = [row_entries, [], [[id_, 0] for id_ in joined_ids]]
    state["waiting"] = [[[[], "", _encode_base64(zstd.compress(json.dumps(store).encode()))]] for store in stores]
    state["counts"]["waiting"] = len(rows)


def _upgrade_format_2(state: dict[str, Any]) -> None:
    """Format 3 has a new label join. The old stores are in blobs, so `read_format_2_entries` converts them later."""
    stores = state.pop("waiting")
    clock = state.pop("clock", 0.0)
    state["log"] = {
        "log_id": state["info"]["log_id"],
        "offsets": dict(state["info"]["offsets"]),
        "topic_ids": state.pop("topic_ids", {}),
        "skip_until": state.pop("skip_until", {}),
        "watermark": {"time": clock},
    }
    examples = json.loads(base64.b64decode(state.pop("pending", "")) or "[]")
    state["partial_step"] = _encode_base64(json.dumps([_upgrade_example(*example) for example in examples]).encode())
    state["idempotency_keys"] = state.pop("keys")
    state["history"] = _upgrade_history(state.pop("story", ""))
    state["blob_digests"] = [digest for store in stores for digests, *_ in store for digest in digests]
    state |= {"format_2_stores": stores, "join": {"watermark": clock}, "label_health": {}, "pending_release": None}
    state["initial_model_digest"] = state.pop("origin", "")


def _upgrade_history(encoded_history: str) -> str:
    """Rename the keys of the metric history, which is stored as JSON in base64."""
    history = json.loads(base64.b64decode(encoded_history) or "{}")
    renamed = {_HISTORY_KEY_RENAMES.get(key, key): value for key, value in history.items()}
    return _encode_base64(json.dumps(renamed | {"recent_rows": {}}).encode())


def _upgrade_example(*fields: Any) -> dict[str, Any]:
    features, label, weight, observe, entry, partition_key, offset, is_scored, is_rejected = fields
    return {
        "features": features,
        "label": label,
        "source": _convert_row(_name_entry_fields(entry or ["", 0]), partition_key, offset),
        "weight": weight,
        "observe": observe,
        "is_scored": is_scored,
        "is_rejected": is_rejected,
    }


def read_format_2_entries(
    stores: list[Any], read_blob: Callable[[str], bytes], unreadable_digests: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield the joined ids, the early labels and the waiting rows of format 2, as entries of format 3.

    The digests of a segment for which `read_blob` raises OSError are added to `unreadable_digests`.
    """
    rows, labels, joined_ids = stores
    for store, state in (joined_ids, _LEARNED), (labels, _EARLY), (rows, _WAITING):
        for digests, presence_bits, inline_data in store:
            try:
                data = b"".join(map(read_blob, digests)) if digests else base64.b64decode(inline_data)
            except OSError:
                unreadable_digests += digests
                continue
            bits = base64.b64decode(presence_bits)
            for index, entry in enumerate(map(_name_entry_fields, json.loads(zstd.decompress(data)))):
                if not digests or bits[index // 8] & (0x80 >> index % 8):
                    entry["id"] = _sort_composite_id(entry["id"])
                    yield entry | {
                        "state": state if entry["silent"] else _BYPASSED,
                        "label": entry["label"] if state == _EARLY else None,
                        "row": _convert_row(entry, "0", 0),
                    }


def _sort_composite_id(row_id: str) -> str:
    """Format 2 kept the fields of a composite record key in the producer's order. Format 3 sorts them by name."""
    with suppress(ValueError):
        if row_id.startswith('{"'):
            fields = json.loads(row_id)
            if json.dumps(fields, separators=(",", ":"), ensure_ascii=False) == row_id:
                return json.dumps(fields, separators=(",", ":"), ensure_ascii=False, sort_keys=True)
    return row_id


def _name_entry_fields(entry: list[Any]) -> dict[str, Any]:
    return _ENTRY_DEFAULTS | dict(zip(_ENTRY_DEFAULTS, entry, strict=False))


def _convert_row(entry: dict[str, Any], partition_key: str, offset: int) -> list[Any]:
    """Return the fields of a stored row of format 3. In a waiting row's entry, "label" is the served prediction."""
    return [entry["id"], entry["row"], partition_key, offset, entry["label"], entry["chances"] or None]


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _upgrade_format_1, 2: _upgrade_format_2}
"""Keyed by the format version that each migration reads."""
