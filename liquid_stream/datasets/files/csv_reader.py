"""Read delimited text. The `csv` module detects the dialect and header and locates errors; Arrow parses the rows."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from liquid_stream.datasets.files.base import MAX_ROW_BYTES, ROW_TOO_LONG_MESSAGE, FileError, FileReader
from liquid_stream.datasets.files.csv_header import (
    CsvRecord,
    build_column_names,
    count_nonblank_fields,
    find_modal_width,
    find_table_start,
    has_requested_column,
    is_units_record,
)

SEPARATORS = "\t;|,"
SNIFF_LINE_COUNT = 100
TOTALS_NOTE = "The last row holds totals and was skipped."


class CsvReader(FileReader):
    """Reads CSV files as spreadsheets export them, skipping title lines, a row of units and a final row of totals.

    Attributes
    ----------
    separator
        The detected field separator, one of `SEPARATORS`.
    column_names
        The name of each field of a record. It is empty for an unnamed column, which is dropped. Without a
        header, the names are the indices 0, 1, 2 and so on, like those of an array's columns.
    """

    def __init__(self, path: Path, encoding: str, requested_columns: Collection[str]) -> None:
        super().__init__(path, encoding, requested_columns)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self.separator, records = self._sniff_records()
        self.default_decimal_mark = "." if self.separator == "," else None
        if not records:
            raise FileError(f"{path} is empty")

        first_record, has_header = find_table_start(records, self.requested_columns)
        if first_record is not records[0]:
            self.notes.append(f"The table starts on line {first_record.first_line}; the lines above were skipped.")
        if has_header:
            self._read_header(first_record, records[records.index(first_record) + 1 :])
        else:
            self.column_names = [str(index) for index in range(len(first_record.fields))]
            self._header_end_line = first_record.first_line - 1
            self.notes.append(
                f"The file has no header: line {first_record.first_line} holds values, "
                f"so the columns are named 0 to {self.column_names[-1]}."
            )
        self.validate_column_names(self.column_names, f"line {first_record.first_line}")
        self.unquoted_columns = set(self.column_names)
        self._unnamed_indices = [index for index, name in enumerate(self.column_names) if index and not name]

    def _read_header(self, header: CsvRecord, data_records: list[CsvRecord]) -> None:
        self.column_names = build_column_names(header, data_records)
        self._header_end_line = header.last_line
        if data_records and is_units_record(data_records[0], data_records[1:]):
            self._header_end_line = data_records[0].last_line
            self.notes.append(f"Line {data_records[0].first_line} holds units and was skipped.")
        if not self.column_names[0]:
            self.notes.append("The first column has no name and was left out as a row index.")

    def iter_chunks(self) -> Iterator[pa.Table]:
        placeholder_names = [str(index) for index in range(len(self.column_names))]
        named_indices = [index for index, name in enumerate(self.column_names) if name]
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=16 * MAX_ROW_BYTES, column_names=placeholder_names
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, invalid_row_handler=self._handle_invalid_row
        )
        convert_options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(placeholder_names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        for block in self._iter_text_blocks():
            try:
                source = pa.BufferReader(block.encode())
                table = pyarrow.csv.read_csv(source, read_options, parse_options, convert_options)
            except pa.ArrowInvalid as error:
                self._validate_records()
                raise FileError(f"{self.path}: {error}") from error
            unnamed_values = (value for index in self._unnamed_indices for value in table[index].unique().to_pylist())
            if any(value and value.strip() for value in unnamed_values):
                self._validate_records()
            yield table.rename_columns(self.column_names).select(named_indices)

    def format_location(self, row_index: int) -> str:
        record = next(islice(self._iter_data_records(), row_index, None))
        return f"line {record.first_line}"

    def _iter_text_blocks(self) -> Iterator[str]:
        """Yield the text after the header in blocks that end at record boundaries.

        Arrow's streaming reader is not used: it includes the rows after an unclosed quote in the quoted field, and it
        decodes on a thread that can hang the interpreter's exit.
        """
        separator = re.escape(self.separator)
        open_quoted_field = r'"(?:[^"]++|"")*+'
        complete_records = re.compile(
            rf'(?:(?:[^"\n]++|(?<=[^{separator}\n])"|{open_quoted_field}"(?= *[{separator}\n]))*+\n)*+'
        )
        padded_quoted_field = re.compile(rf'(?<![^{separator}\n]) *+({open_quoted_field}(?:"|\Z))')
        remainder = ""
        with self.open_text() as file:
            line_count = sum(1 for _ in islice(file, self._header_end_line))
            while len(remainder) < MAX_ROW_BYTES:
                text = file.read(MAX_ROW_BYTES)
                if not text:
                    break
                block = (remainder + text).removeprefix("\ufeff")
                if len(text) < MAX_ROW_BYTES:  # the end of the file
                    block = self._strip_totals_row(f"{block}\n")
                if ' "' in block:
                    block = padded_quoted_field.sub(r"\1", block)
                match = complete_records.match(block) if '"' in block else None
                end = match.end() if match else block.rfind("\n") + 1
                if end:
                    yield block[:end]
                line_count += block.count("\n", 0, end)
                remainder = block[end:]
        if len(remainder) < MAX_ROW_BYTES and complete_records.fullmatch(f"{remainder}\n"):
            yield f"{remainder}\n"
        elif '"' in remainder and "\n" in remainder:
            raise self.make_error(f"line {line_count + 1}", "a quote is not closed where its field ends")
        else:
            raise self.make_error(f"line {line_count + 1}", ROW_TOO_LONG_MESSAGE)

    def _strip_totals_row(self, block: str) -> str:
        """Remove the last row of the file's last block if it is the only one that starts with "total" or "sum"."""
        other_rows, _, last_row = block.rstrip(f' \n"{self.separator}').rpartition("\n")
        totals_pattern = re.compile(
            rf'^"?(grand )?(totals?|sum):?"?{re.escape(self.separator)}', re.IGNORECASE | re.MULTILINE
        )
        if not totals_pattern.match(last_row) or totals_pattern.search(other_rows):
            return block
        if TOTALS_NOTE not in self.notes:
            self.notes.append(TOTALS_NOTE)
        return f"{other_rows}\n"

    def _validate_records(self) -> None:
        """Raise FileError with the line number of the first record that does not match the header, if there is one."""
        for _ in self._iter_data_records():
            pass

    def _iter_data_records(self) -> Iterator[CsvRecord]:
        """Yield the same records as Arrow does, and raise FileError at the first that does not match the header."""
        column_count = len(self.column_names)
        lines = islice(self.iter_lines(), self._header_end_line, None)
        for record in _parse_records(lines, self.separator, self._header_end_line):
            location = f"line {record.first_line}"
            fields = record.fields
            if len(fields) == column_count:
                for index in self._unnamed_indices:
                    if fields[index].strip():
                        raise self.make_error(location, f"column {index + 1} holds {fields[index]!r} but has no name")
                yield record
            elif count_nonblank_fields(fields):
                excerpt = self.separator.join(fields)[:60]
                raise self.make_error(
                    location,
                    f"{excerpt!r} has {len(fields)} field(s) and the table has {column_count}; "
                    f"complete or remove the line, or quote any value that holds {self.separator!r}",
                )

    def _handle_invalid_row(self, row: pyarrow.csv.InvalidRow) -> str:
        """Tell Arrow to skip a row with the wrong number of fields if it is blank, and otherwise to fail."""
        return "error" if row.text.replace(self.separator, "").replace('"', "").strip() else "skip"

    def _sniff_records(self) -> tuple[str, list[CsvRecord]]:
        """Return the most plausible separator and the non-blank records in the first `SNIFF_LINE_COUNT` lines."""
        lines = list(islice(self.iter_lines(), SNIFF_LINE_COUNT))
        records_by_separator = {
            separator: [record for record in _parse_records(lines, separator) if count_nonblank_fields(record.fields)]
            for separator in SEPARATORS
        }
        best_separator = max(SEPARATORS, key=lambda separator: self._score_records(records_by_separator[separator]))
        return best_separator, records_by_separator[best_separator]

    def _score_records(self, records: list[CsvRecord]) -> tuple[bool, int, int]:
        """Rank a candidate split: by containing a requested column, then by records of equal width, then by width."""
        if not records:
            return False, 0, 0
        width, record_count = find_modal_width(records)
        has_requested_name = any(has_requested_column(record, self.requested_columns) for record in records)
        return has_requested_name, record_count if width > 1 else 0, width


def _parse_records(lines: Iterable[str], separator: str, skipped_line_count: int = 0) -> Iterator[CsvRecord]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first_line = skipped_line_count + 1
    with suppress(csv.Error):  # an unclosed quote, which `_iter_text_blocks` reports
        for fields in reader:
            last_line = skipped_line_count + reader.line_num
            yield CsvRecord(first_line, last_line, fields)
            first_line = last_line + 1
