"""Write a sequence of Arrow tables to one CSV, JSON Lines or Parquet file."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from liquid_stream.datasets.files.base import FileError

FORMULA_PATTERN = r"^(?:[\t\r]|\s*[-=+@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
SIGNED_NUMBER_PATTERN = r"^[-+]\d[\d.,]*(?:[eE][-+]?\d+)?$"


def write_tables(tables: Iterable[pa.Table], path: Path | None) -> None:
    """Write `tables` atomically in the format of the extension of `path`, or as CSV to stdout if `path` is None."""
    if path is None:
        _write_csv(iter(tables), sys.stdout.buffer)
        return
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise FileError(f"cannot write {path}: its name must end in one of {', '.join(writers)}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        with temporary_path.open("wb") as file:
            writers[path.suffix.lower()](iter(tables), file)
        temporary_path.replace(path)


def _write_csv(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    for index, table in enumerate(tables):
        columns = [_escape_formulas(column) if column.type == pa.string() else column for column in table.columns]
        escaped_table = pa.Table.from_arrays(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())
        pyarrow.csv.write_csv(escaped_table, file, pyarrow.csv.WriteOptions(include_header=index == 0))


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, FORMULA_PATTERN), pc.match_substring_regex(texts, SIGNED_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _write_json_lines(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    encode_row = json.JSONEncoder(ensure_ascii=False, default=str).encode
    for table in tables:
        file.write("".join(f"{encode_row(row)}\n" for row in table.to_pylist()).encode())


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    first_table = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)
