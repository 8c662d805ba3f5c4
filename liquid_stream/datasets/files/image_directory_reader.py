"""Read a directory of images that has one subdirectory for each class."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from liquid_stream.datasets.files.base import FileError, FileReader
from liquid_stream.datasets.files.directories import (
    IMAGE_EXTENSIONS,
    describe_skipped_files,
    filter_by_extension,
    list_visible_files,
)
from liquid_stream.encoders.images import MAX_IMAGE_BYTES

PATH_COLUMN = "path"
_IMAGES_PER_CHUNK = 64


class ImageDirectoryReader(FileReader):
    """Yields the columns `image_column` (the file's bytes), `label` and `path`.

    If `is_labelled`, the images are shuffled with a fixed seed. Otherwise they are sorted by path.
    """

    def __init__(
        self, path: Path, encoding: str, requested_columns: Collection[str], image_column: str, is_labelled: bool
    ) -> None:
        super().__init__(path, encoding, requested_columns)
        self.index_columns = {PATH_COLUMN}
        self._image_column = image_column
        file_paths = list_visible_files(path)
        image_paths = filter_by_extension(file_paths, IMAGE_EXTENSIONS)
        self.notes += describe_skipped_files(file_paths, image_paths, "PNG, JPEG or WebP")
        if is_labelled:
            if all(len(image_path.parts) > 2 for image_path in image_paths):
                raise FileError(f"{path} has nested subdirectories: pass the one whose subdirectories are the classes")
            image_paths = [image_paths[index] for index in np.random.default_rng(0).permutation(len(image_paths))]
        self._image_paths = image_paths

    def iter_chunks(self) -> Iterator[pa.Table]:
        for start in range(0, len(self._image_paths), _IMAGES_PER_CHUNK):
            paths = self._image_paths[start : start + _IMAGES_PER_CHUNK]
            labels = [_to_valid_utf8(path.parts[0]) if len(path.parts) > 1 else None for path in paths]
            columns = {
                self._image_column: pa.array(map(self._read_image, paths), pa.large_binary()),
                "label": pa.array(labels, pa.string()),
                PATH_COLUMN: list(map(_to_valid_utf8, paths)),
            }
            yield pa.table(columns)

    def format_location(self, row_index: int) -> str:
        return _to_valid_utf8(self._image_paths[row_index])

    def _read_image(self, relative_path: Path) -> bytes:
        with (self.path / relative_path).open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)


def _to_valid_utf8(name: object) -> str:
    return str(name).encode(errors="replace").decode()
