"""The library's exceptions and warnings, and validators for constructor parameters."""

import math
from collections.abc import Sequence
from numbers import Integral


class InputError(ValueError):
    """A batch is invalid and was rejected. The model is unchanged."""


class LimitError(InputError):
    """A batch was rejected because it would grow the model past one of its `Limits`."""


class SnapshotError(ValueError):
    """A snapshot is corrupt, or has a format that this release cannot read."""


class EncoderError(SnapshotError):
    """An encoder cannot be loaded, or is not the one that a model was trained with."""


class InconsistentModelError(RuntimeError):
    """An exception escaped from the middle of an earlier update, so the model cannot be used."""


class ColumnMismatchWarning(UserWarning):
    """A data frame lacks columns that are usually present and has unknown ones, as if they had been renamed."""


def validate_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise ValueError unless `value`, the parameter `name`, is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def validate_positive(name: str, value: float) -> None:
    """Raise ValueError unless `value`, the parameter `name`, is positive and finite."""
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive, not {value!r}")


def validate_hidden_layers(hidden: Sequence[int]) -> None:
    """Raise ValueError unless `hidden` is a non-empty sequence of positive integers."""
    validate_count("the number of hidden layers", len(hidden))
    for width in hidden:
        validate_count("each layer width in hidden", width)
