"""Convert a JSON object in a string, or a list of objects, to flat fields."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ..errors import InputError, LimitError
from .hashing import MAX_NESTING_DEPTH, canonicalize_category
from .literals import parse_json_list, parse_json_object
from .names import is_identifier_name
from .rows_builder import flatten_row
from .values import LIST_TYPES, MAX_MAGNITUDE, EpochSeconds, is_object_list, normalize_value, parse_value


class ObjectFields(NamedTuple):
    """The contents of one value of an object column.

    Attributes
    ----------
    item_count
        The length of a list, or NaN for a single object.
    fields
        The values by column name, which starts with the name of the object column.
    """

    item_count: float
    fields: dict[Hashable, Any]


def may_be_object(value: Any) -> bool:
    """Return False for most values that are not objects, without parsing them."""
    return value.startswith(("{", "[")) if isinstance(value, str) else isinstance(value, LIST_TYPES)


def extract_fields(name: Hashable, value: Any) -> ObjectFields | None:
    """Return the fields of the value of column `name`, or None if it is not a valid object or list of objects.

    >>> extract_fields("details", '{"risk": 641.2}').fields
    {'details.risk': 641.2}
    >>> extract_fields("items", [{"n": 1, "sku": 17}, {"n": 3, "sku": 23}]).fields
    {'items.n.sum': 4.0, 'items.n.mean': 2.0, 'items.n.min': 1.0, 'items.n.max': 3.0, 'items.sku': ['17', '23']}
    """
    try:
        if isinstance(value, str) and (json_object := parse_json_object(value)) is not None:
            return ObjectFields(math.nan, flatten_row({name: json_object}))
        items = parse_json_list(value) if isinstance(value, str) else value
        if isinstance(items, LIST_TYPES) and (not len(items) or is_object_list(items)):
            return ObjectFields(len(items), _aggregate_items(str(name), items))
    except InputError:  # the value is nested too deeply, or two of its fields have the same flat name
        pass
    return None


def _aggregate_items(name: str, items: Any) -> dict[Hashable, Any]:
    values_by_path: dict[str, list[Any]] = {}
    for path, value in _iter_scalars(name, items, 0):
        values_by_path.setdefault(path, []).append(value)
    values_by_path.pop(name, None)  # scalars among the objects
    fields: dict[Hashable, Any] = {}
    for path, values in values_by_path.items():
        fields |= _aggregate_field(path, values)
    return fields


def _iter_scalars(path: str, value: Any, depth: int) -> Iterator[tuple[str, str | float]]:
    """Yield each string and number in `value` with its dotted path, to which a list adds nothing."""
    if depth > MAX_NESTING_DEPTH:
        raise LimitError(f"a list is nested more than {MAX_NESTING_DEPTH} deep")
    value = normalize_value(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_scalars(f"{path}.{key}", item, depth + 1)
    elif isinstance(value, LIST_TYPES):
        for item in value:
            yield from _iter_scalars(path, item, depth + 1)
    elif isinstance(value, str | float | int):
        yield path, value


def _aggregate_field(path: str, values: list[str | float]) -> dict[Hashable, Any]:
    """Return the sum, mean and extremes of a field's numbers, the latest of its dates, and the rest as tags."""
    is_identifier = is_identifier_name(path)
    numbers = []
    dates = []
    tags = []
    for value in values:
        parsed_value = parse_value(value)
        if parsed_value.value_type == "missing":
            continue
        number = parsed_value.resolve_number()
        if number is None or is_identifier or parsed_value.value_type == "code":
            tags.append(value if isinstance(value, str) else canonicalize_category(value))
        elif parsed_value.value_type in ("moment", "date"):
            dates.append(number)
        elif abs(number) < MAX_MAGNITUDE:
            numbers.append(number)

    fields: dict[Hashable, Any] = {}
    if numbers:
        total = math.fsum(numbers)
        fields[f"{path}.sum"] = total
        fields[f"{path}.mean"] = total / len(numbers)
        fields[f"{path}.min"] = min(numbers)
        fields[f"{path}.max"] = max(numbers)
    if dates:
        fields[f"{path}.latest"] = EpochSeconds(max(dates))
    if tags:
        fields[path] = tags
    return fields
