"""Decode JSON messages."""

import json
import struct
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from liquid_service.errors import RejectedError
from liquid_service.messages import schemas
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.message_types import MessageFields
from liquid_service.messages.type_tags import may_have_type_tags, remove_type_tags
from liquid_stream import InputError, Rows
from liquid_stream.parsing.json_depth import check_json_depth
from liquid_stream.parsing.values import has_large_magnitude

_BYTES_PER_CONTAINER = 64
_BYTES_PER_ITEM = 8
_MAX_UNCHECKED_BYTES = 64 * 1024
_MAX_TYPED_ROW_FEATURES = 4096
_DECODE_TIMEOUT_BASE_SECONDS = 0.001
_DECODE_TIMEOUT_SECONDS_PER_BYTE = 1e-7
"""Far more than a row takes if its keys are in the expected order."""


def _build_envelope_type() -> Any:
    """Build a struct with the fields of every message type, all optional. Rows are left as raw JSON."""
    fields: dict[str, tuple[str, Any, Any]] = {}
    for message_type in (schemas.ServedRows, schemas.LabelledIds, schemas.LabelledRows, schemas.PredictRequest):
        for field in msgspec.structs.fields(message_type):
            default = None if field.required else field.default
            field_type = field.type | None if default is None else field.type
            fields[field.name] = (field.name, field_type, default)
    fields["X"] = ("X", list[msgspec.Raw] | None, None)
    fields["x"] = ("x", msgspec.Raw, msgspec.Raw())
    return msgspec.defstruct("Message", fields.values(), forbid_unknown_fields=True)


_decode_envelope = msgspec.json.Decoder(_build_envelope_type()).decode


class _NumericRowDecoder:
    """Decodes rows that have exactly the numeric features in `feature_names`, without building a dict per row."""

    def __init__(self, feature_names: tuple[str, ...]) -> None:
        self.feature_names = feature_names
        names_by_attribute = {f"f{index}": name for index, name in enumerate(feature_names)}
        fields = [(attribute, float) for attribute in names_by_attribute]
        row_type = msgspec.defstruct("Row", fields, rename=names_by_attribute, forbid_unknown_fields=True)
        self._decode_row = msgspec.json.Decoder(row_type).decode
        self._pack_row = struct.Struct(f"{len(feature_names)}d").pack

    def decode_rows(self, raw_rows: list[msgspec.Raw]) -> Rows | None:
        """Return None if a row does not match `feature_names`, or if decoding exceeds its CPU time limit.

        msgspec finds a key that is out of order by linear search, which makes dicts faster for such rows.
        """
        packed_rows = []
        deadline = time.thread_time() + _DECODE_TIMEOUT_BASE_SECONDS if len(raw_rows) > 1 else None
        try:
            for raw_row in raw_rows:
                packed_rows.append(self._pack_row(*msgspec.structs.astuple(self._decode_row(raw_row))))
                if deadline is not None:
                    deadline += len(raw_row) * _DECODE_TIMEOUT_SECONDS_PER_BYTE
                    if time.thread_time() > deadline:
                        return None
        except msgspec.ValidationError:
            return None
        shape = (len(raw_rows), len(self.feature_names))
        values = np.ndarray(shape, np.float64, b"".join(packed_rows))
        return None if has_large_magnitude(values) else Rows(self.feature_names, values)  # a large integer was rounded


class JsonFormat:
    """With `should_remove_type_tags`, a row in a request gets the same column names as an event in a topic."""

    def __init__(self, limits: MessageLimits, should_remove_type_tags: bool) -> None:
        self._limits = limits
        self._should_remove_type_tags = should_remove_type_tags
        self._last_feature_names: tuple[str, ...] = ()
        self._numeric_decoder: _NumericRowDecoder | None = None

    def read_fields(self, body: bytes) -> MessageFields:
        return decode_json(body, self._decode_fields, self._limits)

    def _decode_fields(self, body: bytes) -> MessageFields:
        envelope = _decode_envelope(body)
        if envelope.X is not None and len(envelope.x):
            raise RejectedError('send the field "X" or the field "x", not both')
        raw_rows = [envelope.x] if len(envelope.x) else envelope.X
        if raw_rows and self._should_remove_type_tags and may_have_type_tags(body):
            self._limits.check_shape(len(raw_rows), 1)
            raw_rows = list(map(_remove_row_type_tags, raw_rows))
        path_template = "x" if envelope.X is None else "X[{}]"
        return MessageFields(
            rows=None if raw_rows is None else self._decode_rows(raw_rows, path_template),
            y=_ensure_list(envelope.y),
            ids=_ensure_list(envelope.ids),
            keys=_ensure_list(envelope.keys),
            served_predictions=envelope.served,
            observe=envelope.observe,
            w=envelope.w,
            get_json_rows=lambda: raw_rows or [],
            vectors=envelope.vectors or {},
            request_options=envelope,
        )

    def _decode_rows(self, raw_rows: list[msgspec.Raw], path_template: str) -> Rows:
        """Decode `raw_rows`. `path_template` formats a row index as the row's path in error messages."""
        self._limits.check_shape(len(raw_rows), 1)
        if raw_rows and self._numeric_decoder is not None:
            rows = self._numeric_decoder.decode_rows(raw_rows)
            if rows is not None:
                return rows
        dicts = [msgspec.json.decode(raw_row) for raw_row in raw_rows]
        for row_index, row in enumerate(dicts):
            if not isinstance(row, dict):
                path = path_template.format(row_index)
                raise RejectedError(f'"{path}" must be an object that maps feature names to values')
            if len(row) > self._limits.max_features:
                self._limits.check_shape(1, len(row))
        if dicts:
            self._update_numeric_decoder(dicts[0])
        return Rows.from_input(dicts)

    def _update_numeric_decoder(self, row: dict[str, Any]) -> None:
        """Build a `_NumericRowDecoder` once two consecutive messages start with the same numeric features."""
        names = tuple(row)
        previous_names = self._last_feature_names
        self._last_feature_names = names
        if names != previous_names or not 1 < len(names) <= _MAX_TYPED_ROW_FEATURES:
            return
        if self._numeric_decoder is not None and self._numeric_decoder.feature_names == names:
            return
        needs_no_escaping = all(name.isprintable() and '"' not in name and "\\" not in name for name in names)
        if needs_no_escaping and set(map(type, row.values())) <= {int, float}:
            self._numeric_decoder = _NumericRowDecoder(names)


def _remove_row_type_tags(raw_row: msgspec.Raw) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(remove_type_tags(msgspec.json.decode(raw_row))))


def decode_json[T](body: bytes, decode: Callable[[bytes], T], limits: MessageLimits) -> T:
    """Check the depth and value count of `body`, and return `decode(body)`. Raises RejectedError if it is invalid."""
    _check_value_count(body, limits.max_bytes)
    try:
        check_json_depth(body)
        try:
            return decode(body)
        except msgspec.DecodeError, UnicodeDecodeError:
            # The json module also accepts NaN and a byte order mark, and reports the position of a syntax error.
            utf8_body = body.decode(json.detect_encoding(body)).encode()
            check_json_depth(utf8_body)
            return decode(msgspec.json.encode(json.loads(utf8_body)))
    except (RejectedError, InputError) as error:
        raise RejectedError.from_error(error) from None
    except msgspec.ValidationError as error:
        raise RejectedError(str(error)) from None
    except ValueError as error:
        raise RejectedError(f"the message is neither JSON nor Arrow IPC: {error}", "malformed") from None


def _check_value_count(body: bytes, max_bytes: int) -> None:
    """Reject JSON whose Python objects would take far more memory than `max_bytes`, before any are built."""
    if len(body) <= _MAX_UNCHECKED_BYTES or not _has_too_many_values(np.frombuffer(body, np.uint8), max_bytes):
        return
    # Count again without the characters inside strings.
    characters = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    if _has_too_many_values(np.where(is_in_string, 0, characters), max_bytes):
        raise RejectedError("the message has too many values, or nested ones, for max_body_bytes", "limit")


def _has_too_many_values(characters: np.ndarray, max_bytes: int) -> bool:
    def count_occurrences(character: str) -> int:
        return int(np.count_nonzero(characters == ord(character)))

    container_count = count_occurrences("{") + count_occurrences("[")
    member_count = min(count_occurrences(":"), len(characters) // 6)
    array_item_count = count_occurrences(",") - member_count
    return container_count > max_bytes // _BYTES_PER_CONTAINER or array_item_count > max_bytes // _BYTES_PER_ITEM


def _ensure_list(value: Any) -> Any:
    """Wrap a scalar in a list. None and lists are returned unchanged."""
    return value if value is None or isinstance(value, list) else [value]
