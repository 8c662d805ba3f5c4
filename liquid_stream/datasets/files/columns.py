"""Validate and convert a file's feature columns.

The model's parser, `liquid_stream.parsing`, infers each column's type and parses its values. This module adds only
what requires the whole file: a late row can determine the decimal mark or date order of the first, and whether a
column of unquoted digits holds only numbers.
"""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from liquid_stream.encoders import Encoder
from liquid_stream.errors import InputError
from liquid_stream.parsing.column_types import TYPE_INFERENCE_SAMPLE_SIZE, ColumnType, get_type_key
from liquid_stream.parsing.dataframes import is_arrow_number_list
from liquid_stream.parsing.literals import ALL_MISSING_MARKERS, STYLES_BY_KIND, normalize_text
from liquid_stream.parsing.values import MIN_LARGE_INTEGER, normalize_value, parse_value, parse_vector

TIMESTAMP_TYPE = pa.timestamp("us")
LARGE_INTEGER_TYPE = pa.decimal128(38)
DATE_NAME_PATTERN = re.compile(
    r"(?<![a-z])(?i:date|datetime|timestamp|created|updated|modified)(?![a-z])|Date(?![a-z])|(?i:_at)$|[a-z]At$"
)
SERIAL_DATE_RANGE = (20_000, 60_000)
"""The serial day numbers that spreadsheets store for the dates from 1954 to 2064."""
SERIAL_DATE_UNIX_EPOCH = 25_569
_SECONDS_PER_DAY = 86_400
_NULL_FLOAT = pa.scalar(None, pa.float64())


class InvalidValueError(Exception):
    """The value at `row_index` of a chunk is invalid for its column."""

    def __init__(self, row_index: int, problem: str) -> None:
        super().__init__(problem)
        self.row_index = row_index


class FeatureColumn:
    """A feature column. Its kind is `declared_kind` or is inferred from its first values, and all values must match it.

    Attributes
    ----------
    candidate_styles
        The decimal marks or date orders among `allowed_styles` in which all values so far are valid.
    ambiguous_value
        The first value whose number differed between two candidate styles, or None.
    non_numeric_value
        The first value that is not a number in a column of mostly unquoted digits, or None.
    """

    def __init__(self, name: str, declared_kind: str | None, allowed_styles: Collection[str]) -> None:
        self.name = name
        self.candidate_styles: list[str] = []
        self.ambiguous_value: str | None = None
        self.non_numeric_value: str | None = None
        self._allowed_styles = allowed_styles
        # "clock" admits numbers and dates, because a date may be stored as a number.
        self._declared_kind = "clock" if declared_kind in ("number", "date") else declared_kind
        has_date_name = DATE_NAME_PATTERN.search(name) is not None
        self._is_serial_date = declared_kind == "date" or (declared_kind != "number" and has_date_name)
        self._column_type: ColumnType | None = None
        self._fallback_type: ColumnType | None = None
        """For a column of unquoted digits, the type that applies if any of its values is not a number."""
        self._has_only_integers = True
        self._max_magnitude = 0.0

    @property
    def kind(self) -> str | None:
        """The column's kind, or None if it has had no values."""
        if self._column_type is None:
            return None
        return "date" if self._is_serial_date else self._column_type.kind

    @property
    def is_serial_date(self) -> bool:
        """Whether the values are a spreadsheet's day numbers."""
        return self._column_type is not None and self._is_serial_date

    @property
    def is_dual(self) -> bool:
        """Whether the model reads the values both as categories and as numbers."""
        return self._column_type is not None and self._column_type.is_dual

    def scan_values(self, values: pa.Array, is_unquoted: bool) -> None:
        """Infer the type from a chunk's values if it is unknown, and raise InvalidValueError if any do not match it.

        `is_unquoted` means that the file does not distinguish numbers from strings in this column.
        """
        if values.null_count == len(values):  # in a sparse file, most columns are absent from most chunks
            return
        if self._column_type is None:
            self._infer_type(values, is_unquoted)
        if self._column_type is None:
            return
        if self._column_type.kind == "vector":
            self._parse_vectors(values)
        elif self._column_type.kind in STYLES_BY_KIND:
            try:
                self._scan_numbers(values)
            except InvalidValueError as error:
                if self._fallback_type is None:
                    raise
                self.non_numeric_value = str(values[error.row_index])[:60]
                self._set_type(self._fallback_type, values.type)

    def resolve_style(self, preferred_styles: Collection[str | None]) -> bool:
        """Resolve an ambiguity if exactly one candidate is in `preferred_styles`. Return False if one remains."""
        if self.ambiguous_value is None:
            return True
        matching_styles = [style for style in self.candidate_styles if style in preferred_styles]
        if len(matching_styles) == 1:
            self.candidate_styles = matching_styles
        return len(self.candidate_styles) == 1

    def convert_values(self, values: pa.Array) -> pa.Array:
        """Convert a chunk's values to the Arrow type of the column's kind. The whole file must have been scanned."""
        if self._column_type is None:
            return pa.nulls(len(values), pa.float64())
        if self._column_type.kind == "vector":
            return self._parse_vectors(values)
        if self._column_type.kind in STYLES_BY_KIND:
            numbers = self._parse_numbers(values, self.candidate_styles[0])
            if self._is_serial_date:
                numbers = pc.round(pc.multiply(pc.subtract(numbers, SERIAL_DATE_UNIX_EPOCH), _SECONDS_PER_DAY))
            if self.kind != "date":
                return _parse_large_integers(values, numbers) if self._has_large_integers() else numbers
            microseconds = pc.round(pc.multiply(numbers, 1e6))
            return microseconds.cast(pa.int64(), safe=False).cast(TIMESTAMP_TYPE)
        if pa.types.is_nested(values.type):
            return values
        encoded = values.cast(pa.string()).dictionary_encode()
        distinct_texts = [normalize_text(text) or None for text in encoded.dictionary.to_pylist()]
        return pa.array(distinct_texts, pa.string()).take(encoded.indices)

    def _infer_type(self, values: pa.Array, is_unquoted: bool) -> None:
        """Set the type from `values`, which are not all null. It stays None if they are all missing markers."""
        if pa.types.is_map(values.type):  # its values become dicts, which the model flattens without a vote
            self._set_type(ColumnType("object"), values.type)
            return
        type_keys = (get_type_key(parse_value(normalize_value(value.as_py()))) for value in values.drop_null())
        present_keys = (key for key in type_keys if key != "missing")
        type_counts = Counter(islice(present_keys, TYPE_INFERENCE_SAMPLE_SIZE))
        if type_counts["unreadable"]:
            raise InvalidValueError(
                _find_first_true(values.is_valid()), f"is of type {values.type}; pass --ignore or --encoder for it"
            )
        if not type_counts and self._declared_kind not in ("category", "exact"):
            return
        column_type = ColumnType(type_counts={}).infer_from_counts(type_counts, self._declared_kind)
        if column_type.is_dual and is_unquoted:
            self._fallback_type = column_type
            column_type = ColumnType(type_counts={}).infer_from_counts(type_counts, "number")
        self._set_type(column_type, values.type)

    def _set_type(self, column_type: ColumnType, data_type: pa.DataType) -> None:
        self._column_type = column_type
        styles = STYLES_BY_KIND.get(column_type.kind, ())
        self.candidate_styles = [style for style in styles if style in self._allowed_styles]
        self.ambiguous_value = None
        if column_type.kind != "number" or data_type != pa.string():
            self._is_serial_date = False

    def _scan_numbers(self, values: pa.Array) -> None:
        numbers = self._narrow_styles(values) if values.type == pa.string() else self._parse_numbers(values, ".")
        if numbers.null_count == len(numbers):
            return
        minimum, maximum = pc.min_max(numbers).as_py().values()
        self._is_serial_date &= SERIAL_DATE_RANGE[0] <= minimum and maximum <= SERIAL_DATE_RANGE[1]
        self._max_magnitude = max(self._max_magnitude, maximum, -minimum)
        if self._has_only_integers:
            self._has_only_integers = not pa.types.is_floating(values.type) and pc.floor(numbers).equals(numbers)

    def _has_large_integers(self) -> bool:
        """Whether the column holds integers, such as 64-bit ids, that would collide as floats."""
        return self._has_only_integers and MIN_LARGE_INTEGER <= self._max_magnitude < 10.0**LARGE_INTEGER_TYPE.precision

    def _narrow_styles(self, texts: pa.Array) -> pa.Array:
        """Remove the candidate styles in which `texts` are invalid, and return the numbers in the first valid one."""
        numbers_by_style = {}
        errors = []
        for style in self.candidate_styles:
            try:
                numbers_by_style[style] = self._parse_numbers(texts, style)
            except InvalidValueError as error:
                errors.append(error)
        if not numbers_by_style:
            raise max(errors, key=lambda error: error.row_index)
        self.candidate_styles = list(numbers_by_style)
        numbers, *alternatives = numbers_by_style.values()
        for alternative in alternatives:
            if self.ambiguous_value is None and not alternative.equals(numbers):
                self.ambiguous_value = texts[_find_first_true(pc.not_equal(alternative, numbers))].as_py()
        return numbers

    def _parse_numbers(self, values: pa.Array, style: str) -> pa.Array:
        """Parse numbers, or dates as seconds since the Unix epoch, to float64.

        The fast path is an Arrow cast. If it fails, each distinct value goes through `parse_value`.
        """
        assert self._column_type is not None
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if self._column_type.kind == "date":
                microseconds = values.cast(TIMESTAMP_TYPE, safe=False).cast(pa.int64())
                return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
            castable = _normalize_numeric_text(values, style) if values.type == pa.string() else values
            return _replace_non_finite_with_null(castable.cast(pa.float64(), safe=False))

        encoded = values.dictionary_encode()
        numbers = []
        for dictionary_index, value in enumerate(encoded.dictionary.to_pylist()):
            parsed_value = parse_value(normalize_value(value)).restrict_to_style(style)
            number = self._column_type.convert_number(parsed_value)
            if number is None:
                row_index = _find_first_true(pc.equal(encoded.indices, dictionary_index))
                raise self._make_value_error(row_index, value, self._column_type.kind)
            numbers.append(number)
        return _replace_non_finite_with_null(pa.array(numbers, pa.float64())).take(encoded.indices)

    def _parse_vectors(self, values: pa.Array) -> pa.Array:
        """Parse lists of numbers that have the column's vector length. An empty list is a missing value."""
        column_type = self._column_type
        assert column_type is not None
        if is_arrow_number_list(values.type):
            lengths = values.value_lengths().unique().to_pylist()
            if all(column_type.accepts_vector_length(length) for length in lengths if length):
                return values
        vectors = []
        for row_index, value in enumerate(values.to_pylist()):
            vector = parse_vector(value)
            if vector is None:
                is_valid = parse_value(value).value_type == "missing"
            else:
                is_valid = len(vector) == 0 or column_type.accepts_vector_length(len(vector))
            if not is_valid:
                raise self._make_value_error(row_index, value, f"list of {column_type.vector_length} numbers")
            vectors.append(vector)
        return pa.array(vectors, pa.list_(pa.float64()))

    def _make_value_error(self, row_index: int, value: object, expected_type: str) -> InvalidValueError:
        return InvalidValueError(
            row_index,
            f"holds {str(value)[:60]!r}, which is not a {expected_type} like the column's other values; "
            f"correct or empty it, or pass --columns {self.name + '=category'!r} or --ignore {self.name!r}",
        )


class EncodedColumn(FeatureColumn):
    """A column of images or texts. It is converted to the vectors of `encoder`, or unchanged if that is None."""

    def __init__(self, name: str, encoder: Encoder | None) -> None:
        super().__init__(name, None, ())
        self._encoder = encoder

    def scan_values(self, values: pa.Array, is_unquoted: bool) -> None:
        if self._encoder:
            for row_index, result in enumerate(self._encoder.validate_values(_to_python_values(values))):
                if isinstance(result, InputError):
                    raise InvalidValueError(row_index, str(result))
        self._column_type = ColumnType("vector")

    def convert_values(self, values: pa.Array) -> pa.Array:
        if not self._encoder:
            return values
        return pa.array(self._encoder.encode_values(_to_python_values(values)), pa.list_(pa.float32()))


def _to_python_values(values: pa.Array) -> list[object]:
    return list(map(normalize_value, values.to_pylist()))


def _normalize_numeric_text(texts: pa.Array, decimal_mark: str) -> pa.Array:
    """Prepare strings for a cast to float: replace missing markers with null, and `decimal_mark` with a point.

    The cast must fail for numbers with digit grouping, so a point that is not the decimal mark becomes invalid.
    """
    data_buffer = texts.buffers()[2]
    characters = data_buffer.to_pybytes() if data_buffer else b""
    if characters.translate(None, b"0123456789.,-"):
        is_missing = pc.is_in(pc.ascii_lower(texts), pa.array(list(ALL_MISSING_MARKERS)))
        texts = pc.if_else(is_missing, None, texts)
    if decimal_mark == ".":
        return texts
    return pc.replace_substring(pc.replace_substring(texts, ".", "!"), ",", ".")


def _parse_large_integers(values: pa.Array, rounded_numbers: pa.Array) -> pa.Array:
    """Convert `values` to exact integers. Where a value is not a plain literal, use its float in `rounded_numbers`."""
    integers: list[Decimal | None] = []
    for value, rounded_number in zip(values.to_pylist(), rounded_numbers.to_pylist(), strict=True):
        try:
            integers.append(Decimal(int(value)))
        except TypeError, ValueError:
            integers.append(None if rounded_number is None else Decimal(rounded_number))
    return pa.array(integers, LARGE_INTEGER_TYPE)


def _replace_non_finite_with_null(numbers: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_finite(numbers), numbers, _NULL_FLOAT)


def _find_first_true(mask: pa.Array) -> int:
    return pc.index(mask, True).as_py()
