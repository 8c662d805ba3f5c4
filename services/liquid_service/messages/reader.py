"""Detect a message's format, decode it, and validate the combination of its fields."""

import json

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.arrow_format import ArrowFormat, is_arrow
from liquid_service.messages.json_format import JsonFormat
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.message_types import (
    LateLabels,
    Message,
    MessageFields,
    ServedBatch,
    TrainingBatch,
    is_confluent_framed,
)
from liquid_service.messages.type_tags import should_remove_type_tags
from liquid_service.settings import Settings
from liquid_stream import InputError


class MessageReader:
    """Decodes messages or raises `RejectedError`. It is thread-safe, and fastest if consecutive schemas are equal."""

    def __init__(self, settings: Settings) -> None:
        self.limits = MessageLimits(settings.max_body_bytes, settings.max_rows, settings.max_features)
        self._json_format = JsonFormat(
            self.limits, should_remove_type_tags(settings) and not settings.schema_registry_url
        )
        self._arrow_format = ArrowFormat(self.limits)
        self._excluded_columns = settings.excluded_columns
        self._has_key_field = bool(settings.key_field)

    def read_predict_request(self, body: bytes) -> MessageFields:
        """Decode rows to predict, with optional ids."""
        fields = self._read_fields(body)
        if fields.rows is None:
            raise RejectedError('the field "X" (a list of rows) or "x" (one row) is missing')
        _check_lengths(len(fields.rows), "rows", ids=fields.ids)
        return fields

    def read_message(self, body: bytes) -> Message:
        """Decode a `TrainingBatch`, `LateLabels` or a `ServedBatch`, depending on which fields are present."""
        fields = self._read_fields(body)
        rows = fields.rows
        y = fields.y
        ids = None if fields.ids is None else list(map(str, fields.ids))
        if rows is not None and ids is not None and fields.served_predictions is not None and y is None:
            _check_lengths(len(rows), "rows", ids=ids, served=fields.served_predictions)
            encoded_rows = [msgspec.json.encode(row) for row in fields.get_json_rows()]
            return ServedBatch(ids, encoded_rows, fields.served_predictions, fields.vectors)
        if y is None:
            raise RejectedError('the field "y" is missing or null: learning needs a label for each row')
        w = fields.w if isinstance(fields.w, list | None) else [fields.w] * len(y)
        _check_lengths(len(y), "labels", w=w)
        if rows is None:
            if ids is None:
                raise RejectedError('the field "X" (rows), "x" (one row) or "ids" (of rows served earlier) is missing')
            self.limits.check_shape(len(ids), 1)
            _check_lengths(len(ids), "ids", y=y, keys=fields.keys)
            return LateLabels(ids, y, fields.observe, w, fields.keys)
        if ids is not None or fields.served_predictions is not None:
            raise RejectedError('labelled rows take no "ids" or "served": send "y" with either the rows or their ids')
        _check_lengths(len(rows), "rows", y=y)
        return TrainingBatch(rows, y, fields.observe, w, fields.get_json_rows)

    def is_service_topic(self, values: list[bytes]) -> bool:
        """Whether a topic with these record values is in the service's message format.

        It is unless no value is a valid message and at least one is a user event. Malformed values are ignored.
        """
        has_user_events = False
        for value in values:
            try:
                self.read_message(value)
                return True
            except RejectedError as error:
                has_user_events = has_user_events or _is_user_event(value, error)
        return not has_user_events

    def read_logged_message(self, value: bytes) -> Message:
        """Decode a record from the log. If it looks like a user event, the error names the settings that read those."""
        try:
            return self.read_message(value)
        except RejectedError as error:
            if not _is_user_event(value, error):
                raise
            if is_confluent_framed(value):
                reason = "the record is Avro, Protobuf or JSON Schema: set label_field and schema_registry_url"
            else:
                reason = f"{error}. To learn from events in your own format, set label_field"
            raise RejectedError(reason, error.code) from None

    def _read_fields(self, body: bytes) -> MessageFields:
        self.limits.check_size(len(body))
        try:
            fields = self._arrow_format.read_fields(body) if is_arrow(body) else self._json_format.read_fields(body)
            if fields.keys is not None and (fields.rows is not None or not self._has_key_field):
                raise RejectedError('the field "keys" needs key_field, and goes only with labels for "ids"')
            if fields.rows is not None:
                fields.rows = fields.rows.drop_columns(self._excluded_columns)
            return fields
        except InputError as error:
            raise RejectedError.from_error(error) from None
        except (ArithmeticError, LookupError, NotImplementedError, TypeError) as error:
            # Decoding has no side effects, so processing can continue after any parser error.
            raise RejectedError(f"the message cannot be read: {error!r}", "malformed") from None


def _is_user_event(value: bytes, error: RejectedError) -> bool:
    """Whether `value`, which `read_message` rejected with `error`, looks like an event in a user-defined format."""
    if is_confluent_framed(value):
        return True
    if error.code != "invalid" or is_arrow(value):
        return False
    try:
        document = json.loads(value)
    except ValueError:
        return False
    fields = document if isinstance(document, dict) else {}
    has_message_fields = "ids" in fields or type(fields.get("X")) is list or type(fields.get("x")) is dict
    return bool(document) and not has_message_fields


def _check_lengths(expected_length: int, unit: str, **fields: list | None) -> None:
    for name, values in fields.items():
        if values is not None and len(values) != expected_length:
            raise RejectedError(f'the field "{name}" has {len(values)} values for {expected_length} {unit}')
