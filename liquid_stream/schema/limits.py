"""Bounds on the growth of a model."""

import dataclasses

from ..errors import validate_count


@dataclasses.dataclass(frozen=True)
class Limits:
    """Bounds on how far a stream can grow a model.

    Parameters
    ----------
    features
        The total number of features. Columns beyond it are hashed together. A batch that exceeds it by itself is
        refused.
    categories
        The number of values of one column that get a one-hot feature. The other values are target-encoded.
    classes
        The number of distinct labels. A batch that would exceed it is refused.
    """

    features: int = 100_000
    categories: int = 1_000
    classes: int = 1_000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validate_count(f"the limit on {name}", value)
