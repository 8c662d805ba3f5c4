"""Split and Rotated MNIST. The images and labels are by LeCun, Cortes and Burges."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from liquid_stream.datasets.incremental import class_incremental, domain_incremental
from liquid_stream.datasets.scenario import LabelledData, Scenario

IMAGE_SIZE = 28
PIXEL_COLUMNS = pd.Index([f"p{i}" for i in range(IMAGE_SIZE * IMAGE_SIZE)])
PIXEL_MEAN = 0.1307
PIXEL_STD = 0.3081
CACHE_DIRECTORY = Path("~/.cache/liquid_stream")


def load_mnist(root: str | Path | None = None, *, download: bool = False) -> tuple[LabelledData, LabelledData]:
    """Return `(X_train, y_train), (X_test, y_test)`. Each `X` is a uint8 frame of shape (n_images, 784).

    Parameters
    ----------
    root
        A directory with the four IDX files, gzipped or not, directly or in `raw` or `MNIST/raw`. If None, torchvision
        downloads them once to `~/.cache/liquid_stream`.
    download
        Whether to download the files to `root` if they are missing. Otherwise `root` is never written to.
    """
    from torchvision.datasets import mnist

    directory = Path(CACHE_DIRECTORY if root is None else root).expanduser()
    if (download or root is None) and not _find_idx_file(directory, "train-images-idx3"):
        try:
            mnist.MNIST(directory, download=True)
        except RuntimeError as error:
            raise OSError(f"could not download MNIST; pass a directory with its IDX files. {error}") from error

    def read_split(prefix: str) -> LabelledData:
        images = _read_idx_file(directory, f"{prefix}-images-idx3", mnist.read_image_file)
        labels = _read_idx_file(directory, f"{prefix}-labels-idx1", mnist.read_label_file)
        return _images_to_frame(images), pd.Series(labels, name="label")

    return read_split("train"), read_split("t10k")


def split_mnist(
    root: str | Path | None = None,
    *,
    seed: int = 0,
    classes_per_context: int = 2,
    shuffle_classes: bool = False,
    normalise: bool = False,
    download: bool = False,
) -> Scenario:
    """Build class-incremental MNIST: digits 0 and 1, then 2 and 3, and so on.

    With `shuffle_classes`, `seed` determines the order of the digits. Pixels range from 0 to 255, or with `normalise`
    are standardized by the paper's mean and standard deviation. See `load_mnist` for `root` and `download`.
    """
    (X, y), test = load_mnist(root, download=download)
    digits = (np.random.default_rng(seed).permutation(10) if shuffle_classes else np.arange(10)).tolist()
    groups = [digits[start : start + classes_per_context] for start in range(0, 10, classes_per_context)]
    return _add_pixel_transform(class_incremental(X, y, groups, test=test, seed=seed), normalise)


def rotated_mnist(
    root: str | Path | None = None,
    *,
    seed: int = 0,
    contexts: int = 5,
    rows: int | None = None,
    normalise: bool = False,
    download: bool = False,
) -> Scenario:
    """Build domain-incremental MNIST: each context rotates all images by one angle between -180 and 180 degrees.

    `rows` limits each context's training rows to a random sample of that size. See `split_mnist` for `normalise`, and
    `load_mnist` for `root` and `download`.
    """
    (X, y), test = load_mnist(root, download=download)
    angles = np.random.default_rng(seed).uniform(-180, 180, contexts).tolist()
    transforms = {f"{i + 1}: {angle:.0f}°": partial(_rotate_images, angle=angle) for i, angle in enumerate(angles)}
    scenario = domain_incremental(X, y, transforms, test=test, seed=seed)
    train = tuple(context.take_rows(slice(rows)) for context in scenario.train)  # the rows are already shuffled
    return _add_pixel_transform(replace(scenario, train=train), normalise)


def _find_idx_file(root: Path, name: str) -> Path | None:
    for subdirectory in ("", "raw", "MNIST/raw"):
        for suffix in ("", ".gz"):
            path = root / subdirectory / f"{name}-ubyte{suffix}"
            if path.is_file():
                return path
    return None


def _read_idx_file(root: Path, name: str, parse: Callable[[str], object]) -> np.ndarray:
    from torchvision.datasets.utils import extract_archive

    path = _find_idx_file(root, name)
    if path is None:
        raise FileNotFoundError(
            f"{root} contains neither {name}-ubyte nor {name}-ubyte.gz; pass the MNIST directory, or download it"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        if path.suffix == ".gz":
            extract_archive(path, temporary_directory)
            path = Path(temporary_directory, path.stem)
        return np.asarray(parse(str(path)))


def _images_to_frame(images: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(images.reshape(len(images), -1), columns=PIXEL_COLUMNS, copy=False)


def _rotate_images(X: pd.DataFrame, angle: float) -> pd.DataFrame:
    import torch
    from torchvision.transforms.functional import rotate

    # Rotating an image of 1-based pixel indices gives the source of each output pixel. 0 means outside the image.
    index_image = torch.arange(1, IMAGE_SIZE * IMAGE_SIZE + 1, dtype=torch.float32).view(1, IMAGE_SIZE, IMAGE_SIZE)
    source_indices = rotate(index_image, angle).ravel().long().numpy()
    return _images_to_frame(X.to_numpy().take(source_indices - 1, axis=1) * (source_indices > 0))


def _convert_pixels(X: pd.DataFrame, normalise: bool) -> pd.DataFrame:
    pixels = X.to_numpy().astype(np.float32, order="C")
    return _images_to_frame((pixels / 255 - PIXEL_MEAN) / PIXEL_STD if normalise else pixels)


def _add_pixel_transform(scenario: Scenario, normalise: bool) -> Scenario:
    transform = partial(_convert_pixels, normalise=normalise)
    train = tuple(replace(context, transform=transform) for context in scenario.train)
    test = tuple(replace(context, transform=transform) for context in scenario.test)
    return replace(scenario, train=train, test=test)
