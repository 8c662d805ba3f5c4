"""Detect labels and ids that Protobuf reports as a default value when they are unset."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from liquid_service.settings import RECORD_KEY, Settings

if TYPE_CHECKING:
    from google.protobuf.descriptor import Descriptor, FieldDescriptor

_UNSET_ZERO_NAME = re.compile(r"(.*_)?(UNSPECIFIED|UNKNOWN)", re.IGNORECASE)
_UNSET_JSON_NAME = re.compile(r"UNSPECIFIED|[A-Z][A-Z0-9_]*_(UNSPECIFIED|UNKNOWN)")
"""Stricter than `_UNSET_ZERO_NAME`: JSON does not identify enums, and a plain "unknown" is a common class."""

type FieldPath = tuple[str, ...]


class FieldPaths(NamedTuple):
    """The candidate paths of the label and the id, in lowercase, from the root of an event."""

    label_paths: tuple[FieldPath, ...] = ()
    id_paths: tuple[FieldPath, ...] = ()


def build_field_paths(settings: Settings) -> FieldPaths:
    def expand_path(path: str | None) -> tuple[FieldPath, ...]:
        if not path or path == RECORD_KEY:
            return ()
        prefix = f"{settings.features_field}." if settings.features_field else ""
        candidates = {path, prefix + path.removeprefix(prefix)}
        return tuple(tuple(candidate.lower().split(".")) for candidate in candidates)

    return FieldPaths(expand_path(settings.label_field), expand_path(settings.id_field))


def is_unset_json_enum(label: Any) -> bool:
    """Whether `label` is the proto3 JSON name of an enum's zero value, by Protobuf's style guide."""
    return type(label) is str and _UNSET_JSON_NAME.fullmatch(label) is not None


def clear_unset_fields(event: Any, descriptor: Descriptor, paths: FieldPaths) -> None:
    """Set an unset label or id to None in `event`, the dict form of a message. Features keep their default values."""
    for path in paths.label_paths:
        if match := _find_field(event, descriptor, path):
            parent, field = match
            zero_value = field.enum_type and field.enum_type.values_by_number.get(0)
            if zero_value and parent[field.name] == zero_value.name and _UNSET_ZERO_NAME.fullmatch(zero_value.name):
                parent[field.name] = None
    for path in paths.id_paths:
        if match := _find_field(event, descriptor, path):
            parent, field = match
            if not field.has_presence and parent[field.name] == 0:
                parent[field.name] = None


def _find_field(
    parent: Any, descriptor: Descriptor | None, path: FieldPath
) -> tuple[dict[str, Any], FieldDescriptor] | None:
    """Return the dict that contains the field at `path` and the field's descriptor, or None if it is absent."""
    if descriptor is None or type(parent) is not dict:
        return None
    for field in descriptor.fields:
        if field.name.lower() == path[0] and field.name in parent:
            return (parent, field) if len(path) == 1 else _find_field(parent[field.name], field.message_type, path[1:])
    return None
