"""Decode records in a user-defined format: an event or an array of events, with a label and an id at dotted paths."""

from typing import Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.documents import DocumentDecoder
from liquid_service.messages.field_presence import is_unset_json_enum
from liquid_service.messages.json_format import decode_json
from liquid_service.messages.keys import KeyDecoder, normalize_id
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.message_types import MAX_TEXT_LENGTH, Event, EventBatch, is_confluent_framed
from liquid_service.messages.unreadable import UnreadableFieldLog
from liquid_service.settings import RECORD_KEY, Settings
from liquid_stream.parsing.labels import is_missing_label

_MISSING: Any = object()
_NON_TEXT_SCALAR_TYPES = frozenset({bool, int, float, type(None)})
_MAX_MISSING_MARKER_LENGTH = 16
_DELETE_OPERATIONS = ("d", "t")
"""The values of Debezium's `op` for a deleted row and a truncated table."""


class EventReader:
    def __init__(self, settings: Settings) -> None:
        self._limits = MessageLimits(settings.max_body_bytes, settings.max_rows, settings.max_features)
        self._label_field = str(settings.label_field)
        self._features_field = settings.features_field
        self._features_prefix = f"{settings.features_field}." if settings.features_field else ""
        self._id_field = None if settings.id_field == RECORD_KEY else settings.id_field
        self._key_field = settings.key_field
        self._key_column = settings.key_column
        # A key often identifies a customer rather than an event, so it is an id only if the settings require one.
        self._is_key_an_id = settings.id_field == RECORD_KEY or bool(settings.label_topic)
        self._registry = None
        if settings.schema_registry_url:
            from liquid_service.messages.schema_registry import SchemaRegistry  # slow to import

            self._registry = SchemaRegistry(settings)
        self._key_decoder = KeyDecoder(settings.key_format, self._registry)
        self._document_decoder = DocumentDecoder(settings, self._limits)
        self._unreadable_field_log = UnreadableFieldLog()

    def read_events(self, value: bytes, key: bytes | None, labels_only: bool, topic: str | None = None) -> EventBatch:
        """Decode one record. With `labels_only`, each event needs a label and an id, and its features are dropped.

        An invalid event in an array goes to `validation_errors`, and the others are returned. The schema registry
        needs the record's `topic` to find a schema outside its default context.

        Raises
        ------
        RejectedError
            If the record as a whole is invalid.
        UnavailableError
            If the record needs a schema and the schema registry is unavailable.
        """
        self._limits.check_size(len(value))
        schema_type = None
        if not is_confluent_framed(value):
            document, unreadable_fields = self._document_decoder.decode_document(value)
        elif self._registry is None:
            raise RejectedError("the record is Avro, Protobuf or JSON Schema: set schema_registry_url", "malformed")
        else:
            json_text, unreadable_fields, schema_type = self._registry.decode_record(value, topic)
            document = decode_json(json_text, msgspec.json.decode, self._limits)

        if type(document) is list:
            batch = self._parse_event_array(document, key, labels_only, schema_type, topic)
        else:
            batch = EventBatch(self._parse_event(document, key, labels_only, schema_type, topic), [])
        if unreadable_fields and batch.events and not labels_only:
            batch.unreadable_fields = tuple(
                self._unreadable_field_log.record_field(field)
                for field in unreadable_fields
                if field.path.lower().startswith(self._features_prefix.lower())
            )
        return batch

    def _parse_event_array(
        self, events: list[Any], key: bytes | None, labels_only: bool, schema_type: str | None, topic: str | None
    ) -> EventBatch:
        self._limits.check_shape(len(events), 1)
        event_key = key if len(events) == 1 else None
        batch = EventBatch([], [])
        for index, event in enumerate(events):
            try:
                batch.events += self._parse_event(event, event_key, labels_only, schema_type, topic)
            except RejectedError as error:
                batch.validation_errors.append(RejectedError(f"event {index} of the array: {error}", error.code))
        return batch

    def _parse_event(
        self, event: Any, key: bytes | None, labels_only: bool, schema_type: str | None, topic: str | None
    ) -> list[Event]:
        """Return a list of one event, or an empty list for a deletion. `schema_type` is None for plain JSON."""
        if type(event) is str:
            event = self._document_decoder.decode_embedded_object(event)
        if type(event) is not dict:
            raise RejectedError("an event must be a JSON object")
        row = self._pop_path(event, self._features_field) if self._features_field else event
        if type(row) is str:
            row = self._document_decoder.decode_embedded_object(row)
        label = self._pop_field(event, row, self._label_field)
        if type(row) is dict:
            if row.get("__deleted") == "true":  # set by Debezium's ExtractNewRecordState
                return []
        elif label is None or not labels_only:
            if row is None or self._pop_operation(event) in _DELETE_OPERATIONS:
                return []
            if not labels_only:
                raise RejectedError(f"the event has no object at features_field ({self._features_field})")

        event_id = _format_id(self._pop_field(event, row, self._id_field)) if self._id_field else None
        if event_id is None and key and self._is_key_an_id:
            event_id = _format_id(self._key_decoder.decode_key(key, topic, is_value_framed=schema_type is not None))
        if type(label) is str and len(label) < _MAX_MISSING_MARKER_LENGTH and is_missing_label(label):
            label = None
        _require_scalar("label", label)
        if schema_type in (None, "JSON") and is_unset_json_enum(label):
            label = None

        if labels_only:
            if label is None:
                raise RejectedError(f"the record has no label at label_field ({self._label_field})")
            if event_id is None:
                raise RejectedError("the label has no id: it has no key, and nothing at id_field")
            # The record's key is not read, because a label topic is often keyed by the id.
            key_value = self._pop_field(event, row, self._key_field) if self._key_field else None
            return [Event(event_id, None, label, key_value)]
        if len(row) > self._limits.max_features:
            self._limits.check_shape(1, len(row))
        if not self._key_field:
            return [Event(event_id, row, label)]
        key_value = self._pop_field(event, row, self._key_field)  # it may be outside the row, or have another case
        if key and self._key_field == RECORD_KEY:
            key_value = self._key_decoder.decode_key(key, topic, is_value_framed=schema_type is not None)
        row[self._key_column] = key_value
        return [Event(event_id, row, label, key_value)]

    def _pop_operation(self, event: dict[str, Any]) -> Any:
        """Remove and return Debezium's `op`, which identifies a deletion if the serializer omits null features."""
        parent_path, separator, _ = str(self._features_field).rpartition(".")
        return self._pop_path(event, f"{parent_path}{separator}op")

    def _pop_field(self, event: dict[str, Any], row: Any, path: str) -> Any:
        """Remove and return the value at `path`, relative to `row` or else to `event`. Return None if it is absent."""
        value = _MISSING
        if row is not event and type(row) is dict:
            value = self._pop_path(row, path.removeprefix(self._features_prefix))
        if value is _MISSING:
            value = self._pop_path(event, path)
        return None if value is _MISSING else value

    def _pop_path(self, parent: dict[str, Any], path: str) -> Any:
        """Remove and return the value at a dotted path, or `_MISSING`. Names may contain dots, and match in any case.

        A string that the path passes through is replaced with the object whose JSON it holds.
        """
        if path in parent:
            return parent.pop(path)
        lowercase_path = path.lower()
        for name, value in parent.items():
            lowercase_name = name.lower()
            if not lowercase_path.startswith(lowercase_name):
                continue
            if lowercase_path == lowercase_name:
                return parent.pop(name)
            if lowercase_path[len(lowercase_name)] != ".":
                continue
            if type(value) is str:
                value = parent[name] = self._document_decoder.decode_embedded_object(value)
            if type(value) is dict:
                nested_value = self._pop_path(value, path[len(name) + 1 :])
                if nested_value is not _MISSING:
                    return nested_value
        return _MISSING


def _format_id(value: Any) -> str | None:
    """Return the id as the string that the label join compares, or None if `value` is null or blank."""
    value = normalize_id(value)
    if value is None:
        return None
    _require_scalar("id", value)
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value).strip() or None


def _require_scalar(name: str, value: Any) -> None:
    if type(value) not in _NON_TEXT_SCALAR_TYPES and (type(value) is not str or len(value) > MAX_TEXT_LENGTH):
        raise RejectedError(
            f"the {name} must be a number, a boolean or a string of at most {MAX_TEXT_LENGTH} characters"
        )
