"""Read labelled rows from CSV, Parquet and JSON Lines files of any length, and from directories of images."""

from liquid_stream.datasets.files.base import FileError
from liquid_stream.datasets.files.directories import is_image_directory
from liquid_stream.datasets.files.stream import FileStream
from liquid_stream.datasets.files.writers import write_tables

__all__ = ["FileError", "FileStream", "is_image_directory", "write_tables"]
