"""Build the saved form of a structured array, which is a dict of one array per field."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type State = dict[str, Any]


def name_fields(field_names: str, arrays: NDArray[Any]) -> State:
    """Pair the space-separated `field_names` with the leading entries of `arrays`."""
    return dict(zip(field_names.split(), arrays, strict=False))


def zero_fields(field_names: str, shape: int | tuple[int, ...] = 0) -> State:
    """Return an array of zeros of `shape` for each of the space-separated `field_names`."""
    return {name: np.zeros(shape) for name in field_names.split()}


def pad_rows(matrix: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Append rows of zeros until `matrix` has at least `row_count` rows."""
    return np.pad(matrix, ((0, max(0, row_count - len(matrix))), (0, 0)))
