"""The MNIST loaders, on small IDX files of random pixels."""

import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torch
from torchvision.datasets import MNIST
from torchvision.transforms.functional import rotate

from liquid_stream.datasets import load_mnist, rotated_mnist, split_mnist

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 28, 28), np.uint8)
LABELS = np.arange(40, dtype=np.uint8) % 10


def write_idx_files(directory, gzipped):
    directory.mkdir(parents=True, exist_ok=True)
    for split, rows in ("train", slice(30)), ("t10k", slice(30, 40)):
        for file_type, array in ("images-idx3", IMAGES[rows]), ("labels-idx1", LABELS[rows]):
            data = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            if gzipped:
                (directory / f"{split}-{file_type}-ubyte.gz").write_bytes(gzip.compress(data))
            else:
                (directory / f"{split}-{file_type}-ubyte").write_bytes(data)
    return directory


@pytest.mark.parametrize(("subdirectory", "gzipped"), [("", True), ("raw", False), ("MNIST/raw", True)])
def test_load_mnist_reads_the_directory_without_writing_to_it(tmp_path, subdirectory, gzipped):
    write_idx_files(tmp_path / subdirectory, gzipped)
    before = sorted(tmp_path.rglob("*"))
    (X, y), (X_test, y_test) = load_mnist(tmp_path)
    assert np.array_equal(np.vstack([X, X_test]), IMAGES.reshape(40, 784))
    assert [*y, *y_test] == LABELS.tolist()
    assert sorted(tmp_path.rglob("*")) == before


def test_missing_files_are_downloaded(tmp_path, monkeypatch):
    mirror = write_idx_files(tmp_path / "mirror", gzipped=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        files = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()]
        monkeypatch.setattr(MNIST, "resources", files)
        scenario = split_mnist(tmp_path / "download", download=True)
        server.shutdown()
    assert len(scenario) == 30


def test_missing_file_is_named_in_the_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        split_mnist(tmp_path)


def test_split_mnist_pairs_the_digits_and_normalises_only_on_request(tmp_path):
    write_idx_files(tmp_path, gzipped=True)
    raw = split_mnist(tmp_path, normalise=False)
    normalised = split_mnist(tmp_path, normalise=True)
    assert [sorted(set(context.y)) for context in raw.train] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    pixels, _ = next(raw.batches())
    scaled, _ = next(normalised.batches())
    assert pixels.to_numpy().max() == 255
    assert scaled.to_numpy().dtype == np.float32
    np.testing.assert_allclose(scaled, (pixels / 255 - 0.1307) / 0.3081, atol=1e-6)


def test_rotated_mnist_matches_torchvision_rotation(tmp_path):
    scenario = rotated_mnist(write_idx_files(tmp_path, gzipped=False), seed=4, contexts=3, rows=12)
    assert [len(context) for context in scenario.train] == [12] * 3
    for test, angle in zip(scenario.test, np.random.default_rng(4).uniform(-180, 180, 3), strict=True):
        expected = rotate(torch.from_numpy(IMAGES[30:]), float(angle)).reshape(10, -1).numpy()
        assert np.array_equal(test.X, expected[test.y])
