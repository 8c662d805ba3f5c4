"""Values that match their schema but cannot be converted. Each becomes null, and the rest of its event is kept."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from liquid_service.messages.message_types import MAX_TEXT_LENGTH

logger = logging.getLogger(__name__)

UNREADABLE_COUNT_PREFIX = "unreadable:"
"""Precedes a field's path in the trainer's counts."""
_MAX_NAMED_FIELDS = 100
_OTHER_FIELDS_NAME = "(other fields)"


class UnreadableValue:
    """A placeholder in a decoded document. msgspec refuses to encode it, which is how `encode_document` detects it."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class UnreadableField(NamedTuple):
    """The dotted path of an unreadable value, without array indices, and the reason why it is unreadable."""

    path: str
    cause: str


def encode_document(document: Any) -> tuple[bytes, list[UnreadableField]]:
    """Encode `document` as JSON with null for each `UnreadableValue`, and list the fields that had one."""
    try:
        return msgspec.json.encode(document), []
    except TypeError:
        fields: list[UnreadableField] = []
        return msgspec.json.encode(_replace_unreadable_values(document, "", fields)), fields


def _replace_unreadable_values(value: Any, path: str, fields: list[UnreadableField]) -> Any:
    if isinstance(value, UnreadableValue):
        fields.append(UnreadableField(path.removeprefix("."), value.cause))
        return None
    if isinstance(value, dict):
        return {
            name: _replace_unreadable_values(item, f"{path}.{name}"[:MAX_TEXT_LENGTH], fields)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_unreadable_values(item, path, fields) for item in value]
    return value


def select_unreadable_counts(counts: Mapping[str, int]) -> dict[str, int]:
    """Return the number of unreadable values by path, from the trainer's counts."""
    prefix = UNREADABLE_COUNT_PREFIX
    return {name.removeprefix(prefix): count for name, count in counts.items() if name.startswith(prefix)}


class UnreadableFieldLog:
    """Logs the first unreadable value of each field, and bounds the number of names under which they are counted."""

    def __init__(self) -> None:
        self._logged_paths: set[str] = set()

    def record_field(self, field: UnreadableField) -> str:
        """Return the name under which to count `field`."""
        if field.path not in self._logged_paths:
            if len(self._logged_paths) == _MAX_NAMED_FIELDS:
                return _OTHER_FIELDS_NAME
            self._logged_paths.add(field.path)
            logger.warning("A value of the field %r is read as missing: %r", field.path, field.cause)
        return field.path
