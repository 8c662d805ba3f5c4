"""Find the header among the first records of a CSV file, and the row of units that may follow it."""

from collections import Counter
from collections.abc import Collection, Set
from itertools import pairwise
from typing import NamedTuple

from liquid_stream.datasets.files.base import normalize_column_name
from liquid_stream.parsing.literals import normalize_text, parse_literal


class CsvRecord(NamedTuple):
    """A record and its line numbers, from 1. It spans several lines if a quoted field contains line breaks."""

    first_line: int
    last_line: int
    fields: list[str]


def find_table_start(records: list[CsvRecord], requested_columns: Set[str]) -> tuple[CsvRecord, bool]:
    """Return the first record of the table, which may follow title lines, and whether it is a header.

    `requested_columns` are the normalized names that the caller expects.
    """
    width, _ = find_modal_width(records)
    full_records = [record for record in records if len(record.fields) == width]
    candidates = [record for record in records if has_requested_column(record, requested_columns)] or records
    header = max(candidates, key=lambda record: count_nonblank_fields(record.fields[1:width]))
    if not _is_data_record(header, full_records, requested_columns):
        return header, True
    first_record = next((record for record in full_records if 2 * count_nonblank_fields(record.fields) > width), header)
    return first_record, not _is_data_record(first_record, full_records, requested_columns)


def _is_data_record(record: CsvRecord, full_records: list[CsvRecord], requested_columns: Set[str]) -> bool:
    """Whether the fields of `record` resemble the values in their columns of `full_records`, and not column names."""
    other_rows = [other.fields for other in full_records if other.fields != record.fields]
    if not other_rows or _has_consecutive_integers(record.fields):
        return False
    column_indices = set(map(str, range(len(record.fields))))
    requested_names = (requested_columns - column_indices) & set(map(normalize_column_name, record.fields))
    if 2 * len(requested_names) > len(record.fields):
        return False

    numeric_count = 0
    recurring_count = 0
    novel_count = 0
    for field, values in zip(record.fields, zip(*other_rows, strict=True), strict=False):
        if parse_literal(field).value_type == "missing":
            continue
        if _is_numeric_column(values):
            if not _is_numeric(field):
                return False
            numeric_count += 1
        elif field in values:
            recurring_count += 1
        elif normalize_column_name(field) in requested_names:
            return False
        elif 2 * len(set(values)) <= len(values):
            novel_count += 1
    value_count = numeric_count + recurring_count
    if requested_names and value_count < 2:  # a column can be named after one of its values, as in "spam"
        return False
    return value_count > novel_count


def _has_consecutive_integers(fields: list[str]) -> bool:
    """Whether the numbers in `fields` count upwards, as do pandas' default column names or a range of years."""
    texts = [field.strip() for field in fields if _is_numeric(field)]
    if not all(map(str.isdecimal, texts)):
        return False
    is_long_enough = len(texts) > 2 or texts == ["0", "1"]
    return is_long_enough and all(int(right) - int(left) == 1 for left, right in pairwise(texts))


def build_column_names(header: CsvRecord, data_records: list[CsvRecord]) -> list[str]:
    """Return the header's names, padded or truncated to the modal width of the data without dropping any name."""
    data_width, _ = find_modal_width(data_records or [header])
    names = [normalize_text(name) for name in header.fields]
    named_width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    padded_names = names + [""] * (data_width - len(names))
    return padded_names[: max(data_width, named_width)]


def is_units_record(record: CsvRecord, later_records: list[CsvRecord]) -> bool:
    """Whether `record` has words in the number and date columns, and only blanks or bracketed notes in the others."""
    units = []
    for index, field in enumerate(map(str.strip, record.fields)):
        if parse_literal(field).value_type == "missing":
            continue
        if _is_numeric_column([later.fields[index] for later in later_records if index < len(later.fields)]):
            units.append(field)
        elif field[0] + field[-1] not in ("()", "[]"):
            return False
    return bool(units) and not any(map(_is_numeric, units))


def _is_numeric(text: str) -> bool:
    """Whether `text` is a number or a date."""
    return bool(parse_literal(text).numbers_by_style)


def _is_numeric_column(texts: Collection[str]) -> bool:
    present_count = sum(parse_literal(text).value_type != "missing" for text in texts)
    return 2 * sum(map(_is_numeric, texts)) > present_count


def has_requested_column(record: CsvRecord, requested_columns: Set[str]) -> bool:
    return not requested_columns.isdisjoint(map(normalize_column_name, record.fields))


def count_nonblank_fields(fields: list[str]) -> int:
    return sum(1 for field in fields if field.strip())


def find_modal_width(records: list[CsvRecord]) -> tuple[int, int]:
    """Return the most common number of fields, and the number of records that have it."""
    return Counter(len(record.fields) for record in records).most_common(1)[0]
