"""Read JSON Lines, or one JSON array of objects. The values of a nested object become columns named `outer.inner`."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from liquid_stream.datasets.files.base import CHUNK_CELLS, MAX_COLUMNS, MAX_ROW_BYTES, ROW_TOO_LONG_MESSAGE, FileReader
from liquid_stream.errors import InputError
from liquid_stream.parsing.json_depth import JSON_DEPTH_MESSAGE, check_json_depth
from liquid_stream.parsing.literals import normalize_text
from liquid_stream.parsing.rows_builder import flatten_row

MAX_ABSENT_KEYS = 5_000
"""The maximum difference between the number of distinct keys in a file and the number in its widest row."""
DECODER = json.JSONDecoder(parse_int=str.encode, parse_float=str.encode, parse_constant=str.encode)
"""Keeps each number's literal, as bytes to distinguish it from a string."""
_match_separator = re.compile(r"[\s,\ufeff]+").match


class JsonReader(FileReader):
    """Yields a string column for each key that has occurred so far."""

    def __init__(self, path: Path, encoding: str, requested_columns: Collection[str]) -> None:
        super().__init__(path, encoding, requested_columns)
        self._column_names_by_key: dict[str, str] = {}
        self._max_row_width = 0

    def iter_chunks(self) -> Iterator[pa.Table]:
        rows: list[dict[str, Any]] = []
        chunk_size = 0
        keys = self._column_names_by_key.keys()
        for line_number, character_count, row in self._iter_records():
            rows.append(row)
            if not row.keys() <= keys:
                self._add_keys(row, line_number)
            chunk_size += character_count
            if chunk_size >= MAX_ROW_BYTES or len(rows) * len(keys) >= CHUNK_CELLS:
                yield self._build_table(rows)
                rows = []
                chunk_size = 0
        if rows:
            yield self._build_table(rows)

    def format_location(self, row_index: int) -> str:
        line_number, _, _ = next(islice(self._iter_records(), row_index, None))
        return f"line {line_number}"

    def _iter_records(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Yield the first line number, the length in characters and the flattened row of each non-empty object."""
        text = ""
        start = 0
        line_number = 1
        is_first_token = True
        is_in_array = False
        with self.open_text() as file:
            while True:
                if len(text) - start < MAX_ROW_BYTES:
                    new_text = file.read(2 * MAX_ROW_BYTES)
                    if new_text:
                        text = text[start:] + new_text
                        start = 0
                if start == len(text):
                    break
                if separator := _match_separator(text, start):
                    end = separator.end()
                elif (is_first_token and text[start] == "[") or (is_in_array and text[start] == "]"):
                    end = start + 1
                    is_first_token = False
                    is_in_array = not is_in_array
                else:
                    row, end = self._parse_object(text, start, line_number)
                    is_first_token = False
                    if row:
                        yield line_number, end - start, row
                line_number += text.count("\n", start, end)
                start = end
        if is_in_array:
            raise self.make_error(f"line {line_number}", "the array is not closed, so the file may be truncated")

    def _parse_object(self, text: str, start: int, line_number: int) -> tuple[dict[str, Any], int]:
        """Parse the object at index `start` of `text`. Return it flattened, and the index after its end."""
        try:
            row, end = DECODER.raw_decode(text, start)
            check_json_depth(text[start:end].encode(errors="surrogatepass"))
            if isinstance(row, dict):
                may_be_nested = text.count("{", start, end) > 1
                return (flatten_row(row) if may_be_nested else row), end
            problem = "a JSON array" if isinstance(row, list) else "not a JSON object"
        except json.JSONDecodeError as error:
            error_offset = error.pos - start
            may_be_truncated = error_offset >= MAX_ROW_BYTES - 8 or "Unterminated" in error.msg
            if len(text) - start >= MAX_ROW_BYTES and may_be_truncated:
                raise self.make_error(f"line {line_number}", ROW_TOO_LONG_MESSAGE) from None
            problem = f"not JSON ({error.msg} at character {error_offset + 1})"
        except InputError as error:
            raise self.make_error(f"line {line_number}", str(error)) from None
        except RecursionError:  # the object's end is unknown until it is parsed, so its depth is checked afterwards
            raise self.make_error(f"line {line_number}", JSON_DEPTH_MESSAGE) from None
        excerpt = text[start : start + 40].partition("\n")[0]
        raise self.make_error(f"line {line_number}", f"expected an object for each row, but {excerpt!r} is {problem}")

    def _add_keys(self, row: dict[str, Any], line_number: int) -> None:
        for key in row:
            if key not in self._column_names_by_key:
                self._column_names_by_key[key] = normalize_text(key)
        self._max_row_width = max(self._max_row_width, len(row))
        key_count = len(self._column_names_by_key)
        if key_count > min(MAX_COLUMNS, self._max_row_width + MAX_ABSENT_KEYS):
            raise self.make_error(
                f"line {line_number}",
                f"there are {key_count:,} different keys up to this line, and each is a column; a file may have "
                f"{MAX_COLUMNS:,}, and {MAX_ABSENT_KEYS:,} more than its widest row. Move data out of the keys",
            )

    def _build_table(self, rows: list[dict[str, Any]]) -> pa.Table:
        """Build a table with a column for every known key. The keys that `rows` lack share one array of nulls."""
        names = list(self._column_names_by_key.values())
        self.validate_column_names(names, "among its keys")
        present_keys = set().union(*rows)
        nulls = pa.nulls(len(rows), pa.string())
        columns = [
            self._build_column(name, [row.get(key) for row in rows]) if key in present_keys else nulls
            for key, name in self._column_names_by_key.items()
        ]
        return pa.Table.from_arrays(columns, names)

    def _build_column(self, name: str, values: list[Any]) -> pa.Array:
        """Convert `values` to strings, and mark the column as unquoted if numbers and booleans outnumber strings."""
        value_types = list(map(type, values))
        if value_types.count(bytes) + value_types.count(bool) > value_types.count(str):
            self.unquoted_columns.add(name)
        if bool in value_types or list in value_types:
            values = [_serialize_value(value) if isinstance(value, bool | list) else value for value in values]
        return pa.array(values, pa.string())


def _serialize_value(value: Any) -> str | bytes:
    """Encode a boolean or a list as JSON, which is how a string column stores it."""
    if isinstance(value, list) and {*map(type, value)} == {bytes}:
        return b"[%s]" % b",".join(value)
    return json.dumps(value, default=json.loads)
