"""The types of decoded messages."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from liquid_service.errors import RejectedError
from liquid_stream import Rows

MAX_TEXT_LENGTH = 256
BoundedText = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Label = bool | int | float | BoundedText
Id = int | BoundedText
Weight = Annotated[float, Meta(ge=0)]


class MessageFields(Struct):
    """The fields of a JSON or Arrow message, before their combination is validated."""

    rows: Rows | None = None
    y: list[Label] | None = None
    ids: list[Id] | None = None
    keys: list[Id] | None = None
    served_predictions: list[Label | None] | None = None
    observe: bool = False
    w: list[Weight] | Weight | None = None
    get_json_rows: Callable[[], Sequence[Any]] = list
    """Returns the rows as values that msgspec encodes as JSON objects."""
    vectors: dict[bytes, bytes] = {}
    request_options: Any = None
    """The decoded JSON envelope, which has the options of a `PredictRequest`. None for Arrow."""


class TrainingBatch(Struct):
    """Labelled rows."""

    rows: Rows
    y: list[Label]
    observe: bool
    w: list[float] | None = None
    get_json_rows: Callable[[], Sequence[Any]] = list


class LateLabels(Struct):
    """Labels for rows that were served earlier."""

    ids: list[str]
    y: list[Label]
    observe: bool
    w: list[float] | None = None
    keys: list[Id] | None = None


class ServedBatch(Struct):
    """Served rows, encoded as JSON, and their predictions. They are buffered until their labels arrive."""

    ids: list[str]
    rows: list[bytes]
    predictions: list[Label | None]
    vectors: dict[bytes, bytes] = {}
    """The encoders' vectors for these rows, by digest."""


class Event(Struct, gc=False):
    """An event in a user-defined format: a row, a label, or both."""

    id: str | None
    row: dict[str, Any] | None
    label: Label | None
    key_value: Any = None
    """The value of `key_field`, if there is one."""


class EventBatch(Struct, gc=False):
    """The valid events of one record, and an error for each invalid one."""

    events: list[Event]
    validation_errors: list[RejectedError]
    unreadable_fields: tuple[str, ...] = ()
    """The path of each feature value that was replaced with null because it cannot be converted."""


class KeyCommand(Struct):
    """Replaces the model of `key` with the snapshot `model`. If that is None, it deletes the key."""

    key: str
    model: bytes | None


Message = TrainingBatch | LateLabels | ServedBatch | EventBatch | KeyCommand


def is_confluent_framed(value: bytes) -> bool:
    """Whether `value` is in Confluent's wire format."""
    return len(value) > 5 and value[0] == 0
