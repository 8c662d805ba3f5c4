"""The built-in streams. Only the two MNIST streams need a download."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquid_stream.datasets.incremental import blurred, class_incremental, domain_incremental, instance_incremental
from liquid_stream.datasets.mnist import rotated_mnist, split_mnist
from liquid_stream.datasets.payments import generate_payments
from liquid_stream.datasets.scenario import LabelledData, Scenario

ROWS_PER_CONCEPT = 2_500


class StreamSpec(NamedTuple):
    """A built-in stream: its one-line description, and a function that builds it from a `seed`."""

    description: str
    factory: Callable[..., Scenario]


def load_stream(name: str, *, seed: int = 0, mnist: str | Path | None = None) -> Scenario:
    """Build the stream `name` of `STREAMS`. `mnist` is a directory with the MNIST files, used instead of a download.

    >>> load_stream("split-digits").names
    ['0, 1', '2, 3', '4, 5', '6, 7', '8, 9']
    """
    if name not in STREAMS:
        raise ValueError(f"there is no built-in stream {name!r}; choose from {', '.join(STREAMS)}")
    factory = STREAMS[name].factory
    return factory(mnist, seed=seed) if name.endswith("-mnist") else factory(seed=seed)


def _load_digits() -> LabelledData:
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    return pd.DataFrame(X).add_prefix("p"), pd.Series(y, name="label")


def _make_split_digits(seed: int) -> Scenario:
    return class_incremental(*_load_digits(), seed=seed)


def _make_blurred_digits(seed: int) -> Scenario:
    return blurred(_make_split_digits(seed), seed=seed)


def _make_rotated_digits(seed: int) -> Scenario:
    transforms = {f"{angle}°": partial(_rotate_digits, angle=angle) for angle in range(0, 360, 72)}
    return domain_incremental(*_load_digits(), transforms, seed=seed)


def _rotate_digits(X: pd.DataFrame, angle: int) -> pd.DataFrame:
    from scipy import ndimage

    images = X.to_numpy().reshape(-1, 8, 8)
    rotated = ndimage.rotate(images, angle, axes=(2, 1), reshape=False, order=1, mode="grid-constant")
    return pd.DataFrame(rotated.reshape(len(X), -1).round(2), columns=X.columns)


def _collect_rows(samples: Iterable[tuple[dict[Any, Any], Any]]) -> LabelledData:
    rows, labels = zip(*samples, strict=True)
    return pd.DataFrame(list(rows)).rename(columns=str), pd.Series(labels, name="label")


def _make_river_scenario(dataset_name: str, build_scenario: Callable[..., Scenario], seed: int) -> Scenario:
    from river import datasets

    X, y = _collect_rows(getattr(datasets, dataset_name)())
    return build_scenario(X, y, seed=seed)


def _make_concept_drift_scenario(generator_name: str, parameter: str, concepts: tuple[int, ...], seed: int) -> Scenario:
    """Build one context per concept from a River generator, whose `parameter` selects the concept."""
    from river.datasets import synth

    samples: list[tuple[dict[Any, Any], Any]] = []
    for i, concept in enumerate(concepts):
        generator = getattr(synth, generator_name)(**{parameter: concept}, seed=seed * len(concepts) + i)
        samples += islice(generator, ROWS_PER_CONCEPT)
    X, y = _collect_rows(samples)
    names = [f"{i + 1}: concept {concept}" for i, concept in enumerate(concepts)]
    return domain_incremental(X, y, np.repeat(names, ROWS_PER_CONCEPT).tolist(), seed=seed)


STREAMS = {
    "split-digits": StreamSpec("8x8 handwritten digits, two new classes at a time", _make_split_digits),
    "blurred-digits": StreamSpec("split-digits with gradual transitions between the pairs", _make_blurred_digits),
    "rotated-digits": StreamSpec("8x8 handwritten digits, rotated by five successive angles", _make_rotated_digits),
    "segments": StreamSpec(
        "patches of outdoor images in 7 classes, with no drift",
        partial(_make_river_scenario, "ImageSegments", instance_incremental),
    ),
    "split-segments": StreamSpec(
        "segments, two new classes at a time", partial(_make_river_scenario, "ImageSegments", class_incremental)
    ),
    "phishing": StreamSpec(
        "web pages, phishing or not", partial(_make_river_scenario, "Phishing", instance_incremental)
    ),
    "sea": StreamSpec(
        "synthetic: a threshold that changes abruptly",
        partial(_make_concept_drift_scenario, "SEA", "variant", (0, 3, 2, 0)),
    ),
    "sine": StreamSpec(
        "synthetic: a curved boundary whose labels are repeatedly inverted",
        partial(_make_concept_drift_scenario, "Sine", "classification_function", (0, 1, 0, 1)),
    ),
    "agrawal": StreamSpec(
        "synthetic: loan applications under changing rules",
        partial(_make_concept_drift_scenario, "Agrawal", "classification_function", (0, 2, 6, 0)),
    ),
    "payments": StreamSpec(
        "synthetic: card payments with ids, rare fraud, and then a wave of card testing", generate_payments
    ),
    "split-mnist": StreamSpec("MNIST, two new classes at a time (download)", split_mnist),
    "rotated-mnist": StreamSpec("MNIST, rotated by five successive random angles (download)", rotated_mnist),
}
