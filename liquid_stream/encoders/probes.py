"""Fixed inputs whose vectors characterize an encoder: its weights, preprocessing, prompt and pooling together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..numerics.arrays import Array

SIGNATURE_SIZE = 8
SIGNATURE_TOLERANCE = 0.02
"""The relative distance up to which two signatures match. It allows for rounding differences between devices."""


def create_probes(input_type: str) -> list[Any]:
    """Return two images or two texts. Snapshots store their signatures, so they must never change."""
    if input_type == "text":
        # The second text is longer than most encoders' input, so its vector depends on where it is truncated.
        return ["Où est my Card? It's 12 €.", " ".join(f"Order {number} is late." for number in range(150))]
    rows, columns, channels = np.ogrid[:96, :128, 1:4]
    waves = np.sin(rows * channels / 9) * np.cos(columns * columns / 900 + channels)
    image = Image.fromarray(np.rint(127.5 + 127.5 * waves).astype(np.uint8))
    return [image, image.transpose(Image.Transpose.ROTATE_90)]


def compute_signatures(vectors: Array) -> list[list[float]]:
    """Reduce each vector to `SIGNATURE_SIZE` numbers by a random projection, which roughly preserves distances."""
    # Unlike `Generator`, `RandomState` yields the same numbers in every NumPy release.
    projection = np.random.RandomState(0).standard_normal((vectors.shape[1], SIGNATURE_SIZE))
    return [[float(f"{number:.4g}") for number in signature] for signature in vectors @ projection]


def signatures_match(actual: Sequence[Sequence[float]], expected: Sequence[Sequence[float]]) -> bool:
    distances = np.linalg.norm(np.subtract(actual, expected), axis=1)
    return bool(np.all(distances <= SIGNATURE_TOLERANCE * np.linalg.norm(expected, axis=1)))
