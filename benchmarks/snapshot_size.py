"""The size of a model's state."""

from compression import zstd

from liquid_stream import LiquidClassifier

HEADER_BYTES = 48


def measure_megabytes(model: LiquidClassifier) -> float:
    """Return the size of the model's snapshot before compression."""
    return len(zstd.decompress(model.to_bytes()[HEADER_BYTES:])) / 1e6
