"""The base class and the limits that all file readers share."""

import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from liquid_stream.parsing.literals import casefold_text
from liquid_stream.schema.schema import Limits

COMPRESSION_BY_EXTENSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
MAX_ROW_BYTES = 2**21
ROW_TOO_LONG_MESSAGE = f"a row may hold at most {MAX_ROW_BYTES >> 20} MiB"
MAX_COLUMNS = Limits().features
CHUNK_CELLS = 2**19


class FileError(ValueError):
    """A file is invalid or unreadable. The message states the location, the cause and the fix."""


class FileReader(ABC):
    """Reads a file as a sequence of Arrow tables. Columns hold strings unless the format is typed.

    Attributes
    ----------
    requested_columns
        The normalized names of the columns that the caller expects, which help to locate a CSV header.
    notes
        Messages for the user about content that was skipped.
    unquoted_columns
        The columns whose values the file does not mark as strings.
    index_columns
        The columns that identify rows, such as a pandas index, and are not features.
    """

    default_decimal_mark: str | None = "."
    """The decimal mark to assume if the values are valid with either."""

    def __init__(self, path: Path, encoding: str, requested_columns: Collection[str]) -> None:
        self.path = path
        self.encoding = encoding
        self.requested_columns = set(map(normalize_column_name, requested_columns))
        self.notes: list[str] = []
        self.unquoted_columns: set[str] = set()
        self.index_columns: set[str] = set()

    @abstractmethod
    def iter_chunks(self) -> Iterator[pa.Table]:
        """Yield the rows in chunks. Each chunk has all columns of every chunk that was read before it."""

    @abstractmethod
    def format_location(self, row_index: int) -> str:
        """Describe the location of a row for an error message, such as "line 7". This may read the file again."""

    def make_error(self, location: str, problem: str) -> FileError:
        return FileError(f"{self.path}, {location}: {problem}")

    def open_text(self) -> io.TextIOWrapper:
        compression = COMPRESSION_BY_EXTENSION.get(self.path.suffix.lower())
        return io.TextIOWrapper(pa.input_stream(self.path, compression=compression, buffer_size=2**16), self.encoding)

    def iter_lines(self) -> Iterator[str]:
        with self.open_text() as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
                if len(line) == MAX_ROW_BYTES:
                    raise self.make_error(f"line {line_number}", ROW_TOO_LONG_MESSAGE)
                yield line.removeprefix("\ufeff")

    def validate_column_names(self, names: Sequence[str], location: str) -> None:
        if len(names) > MAX_COLUMNS:
            raise self.make_error(location, f"a file may have at most {MAX_COLUMNS:,} columns")
        if duplicate_names := [name for name, count in Counter(names).items() if name and count > 1]:
            raise self.make_error(location, f"more than one column is named {duplicate_names[0]!r}; rename one")


def match_column_names(requested_names: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map each of `requested_names` to its match in `names`, omitting those that have none.

    An exact match takes precedence, then a unique match after `casefold_text`, then a unique match after
    `normalize_column_name`.
    """
    if not requested_names:
        return {}
    matches = {name: name for name in requested_names if name in names}
    for get_key in (casefold_text, normalize_column_name):
        keys = list(map(get_key, names))
        key_counts = Counter(keys)
        names_by_key = {key: name for key, name in zip(keys, names, strict=True) if key_counts[key] == 1}
        inexact_matches = {
            name: names_by_key[get_key(name)] for name in requested_names if get_key(name) in names_by_key
        }
        matches = inexact_matches | matches
    return matches


def normalize_column_name(name: str) -> str:
    """Casefold `name` and remove its word separators, so that `Order Date`, `order_date` and `OrderDate` are equal."""
    return re.sub(r"[\s_-]+", "", casefold_text(name))
