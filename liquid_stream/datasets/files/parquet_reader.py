"""Read a Parquet file, or a directory of Parquet parts. The fields of a struct become columns named `outer.inner`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from liquid_stream.datasets.files.base import CHUNK_CELLS, FileError, FileReader
from liquid_stream.datasets.files.directories import (
    PARQUET_EXTENSIONS,
    describe_skipped_files,
    filter_by_extension,
    list_visible_files,
)
from liquid_stream.parsing.dataframes import get_pandas_index_columns
from liquid_stream.parsing.literals import normalize_text
from liquid_stream.parsing.names import get_natural_sort_key

_CHUNK_BYTES = 2**26
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOG_PATTERNS = {"Delta Lake": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
"""These table formats retain deleted rows in their Parquet files, and record the deletions in a log."""


class ParquetReader(FileReader):
    """Yields the parts in the natural order of their paths, with the union of their columns and their own types.

    A directory named `key=value`, as Spark and Hive write, adds a column to the parts below it.
    """

    def __init__(self, path: Path, encoding: str, requested_columns: Collection[str]) -> None:
        super().__init__(path, encoding, requested_columns)
        self._row_counts = dict.fromkeys(self._list_parts() if path.is_dir() else [path], 0)
        """The number of rows in each part, by its path."""
        schemas = []
        for part_path in self._row_counts:
            with _open_part(part_path) as file:
                self._row_counts[part_path] = file.metadata.num_rows
                self.index_columns.update(map(normalize_text, get_pandas_index_columns(file.schema_arrow)))
                schemas.append(self._convert_table(file.schema_arrow.empty_table(), part_path).schema)
        try:
            self._empty_table = pa.unify_schemas(schemas, promote_options="permissive").empty_table()
        except pa.ArrowException as error:
            raise FileError(f"{path}: its parts have incompatible column types: {error}") from error

    def iter_chunks(self) -> Iterator[pa.Table]:
        for part_path in self._row_counts:
            with _open_part(part_path) as file:
                for batch in file.iter_batches(_compute_chunk_row_count(file.metadata), use_threads=False):
                    table = self._convert_table(pa.Table.from_batches([batch]), part_path)
                    if table.schema != self._empty_table.schema:
                        table = pa.concat_tables([self._empty_table, table], promote_options="permissive")
                    yield table

    def format_location(self, row_index: int) -> str:
        for part_path, row_count in self._row_counts.items():
            if row_index < row_count:
                prefix = "" if part_path == self.path else f"{part_path.relative_to(self.path)}, "
                return f"{prefix}row {row_index + 1}"
            row_index -= row_count
        raise IndexError("row_index exceeds the number of rows")

    def _list_parts(self) -> list[Path]:
        for format_name, pattern in _TRANSACTION_LOG_PATTERNS.items():
            if any(self.path.glob(pattern)):
                raise FileError(
                    f"{self.path} is a table of {format_name}, whose files include deleted rows; "
                    "export it as plain Parquet"
                )
        file_paths = [path for path in list_visible_files(self.path) if not _is_job_metadata(path)]
        part_paths = filter_by_extension(file_paths, PARQUET_EXTENSIONS)
        if not part_paths:
            raise FileError(f"{self.path} is a directory that contains no .parquet files or PNG, JPEG or WebP images")
        self.notes += describe_skipped_files(file_paths, part_paths, "Parquet")
        return [self.path / path for path in sorted(part_paths, key=get_natural_sort_key)]

    def _convert_table(self, table: pa.Table, part_path: Path) -> pa.Table:
        """Flatten the structs, normalize the names and types, and add the partition columns of `part_path`."""
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        names = [normalize_text(name) for name in table.column_names]
        self.validate_column_names(names, "schema")
        columns = dict(zip(names, map(_normalize_column_type, table.columns), strict=True))
        self.unquoted_columns.update(
            name for name, column in columns.items() if column.type not in (pa.string(), pa.null())
        )
        for name, value in _parse_partition_values(part_path.relative_to(self.path)).items():
            if name not in columns:
                columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(table))
                self.unquoted_columns.add(name)
        return pa.table(columns)


@contextmanager
def _open_part(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        # In nanoseconds, Arrow's default, INT96 timestamps overflow outside the years 1677 to 2262.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as file:
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        raise FileError(f"{path} is damaged or is not Parquet: {error}") from error


def _is_job_metadata(relative_path: Path) -> bool:
    """Whether the path is a marker such as `_SUCCESS`, or is uncommitted output under `_temporary`."""
    return any(part.startswith("_") and "=" not in part for part in relative_path.parts)


def _parse_partition_values(relative_path: Path) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in relative_path.parent.parts if "=" in name)
    return {
        normalize_text(unquote(key)): None if value == _NULL_PARTITION_VALUE else unquote(value) for key, value in pairs
    }


def _compute_chunk_row_count(metadata: pyarrow.parquet.FileMetaData) -> int:
    """Return the number of rows per chunk that respects both `CHUNK_CELLS` and `_CHUNK_BYTES`."""
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    max_bytes_per_row = max((group.total_byte_size // max(group.num_rows, 1) for group in row_groups), default=0)
    row_limit_by_cells = CHUNK_CELLS // max(8, metadata.num_columns)
    row_limit_by_bytes = _CHUNK_BYTES // (max_bytes_per_row + 1)
    return max(1, min(row_limit_by_cells, row_limit_by_bytes))


def _normalize_column_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode a dictionary column, and cast every string type to `pa.string()`."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column
