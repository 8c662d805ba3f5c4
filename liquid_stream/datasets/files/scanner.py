"""The first pass over a file, which validates its values and determines its column types."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liquid_stream.datasets.files.base import COMPRESSION_BY_EXTENSION, FileError, FileReader, match_column_names
from liquid_stream.datasets.files.columns import EncodedColumn, FeatureColumn, InvalidValueError
from liquid_stream.datasets.files.csv_reader import CsvReader
from liquid_stream.datasets.files.directories import PARQUET_EXTENSIONS, is_image_directory
from liquid_stream.datasets.files.image_directory_reader import ImageDirectoryReader
from liquid_stream.datasets.files.json_reader import JsonReader
from liquid_stream.datasets.files.labels import LabelColumn
from liquid_stream.datasets.files.parquet_reader import ParquetReader
from liquid_stream.encoders import Encoder
from liquid_stream.parsing.column_types import parse_declared_kinds
from liquid_stream.parsing.labels import parse_label_literals
from liquid_stream.parsing.literals import DATE_ORDERS, DECIMAL_MARKS, normalize_text, parse_json_list
from liquid_stream.schema.schema import Limits

READER_BY_EXTENSION: dict[str, type[FileReader]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".data"], CsvReader),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JsonReader),
    **dict.fromkeys(PARQUET_EXTENSIONS, ParquetReader),
}
MAX_CONTEXTS = 50
MAX_CLASSES = Limits().classes
_MAX_LISTED_COLUMNS = 100


class FileScanner:
    """The columns and classes of a file. The constructor reads all of it, and raises `FileError` at the first error.

    Parameters
    ----------
    path
        A CSV, JSON or Parquet file, or a directory of Parquet parts or of images.
    label
        The column to predict. Rows that have no label are skipped.
    context
        A column whose value changes when a new context begins. It is not a feature.
    columns
        Column kinds that override the inferred ones, as for `LiquidClassifier`.
    ignore
        Columns of the kind `ignore`.
    text
        Columns of the kind `exact`: categories that are compared verbatim.
    encoders
        An encoder for each column that is converted to vectors. For a directory of images, the first image encoder's
        key is the name of the image column.
    model_columns
        A trained model's columns and their kinds. Only these are read, under the model's names.
    keep
        Columns that `iter_unlabelled_chunks` also yields, unconverted.
    decimal
        The decimal mark, `"."` or `","`, for numbers that are otherwise ambiguous.
    date_order
        The first component, `"day"` or `"month"`, of dates that are otherwise ambiguous.
    encoding
        The character encoding of a text file.
    progress
        Called with the number of rows scanned so far.

    Attributes
    ----------
    declared_kinds
        The kinds from `columns`, `ignore` and `text`, under the file's column names.
    notes
        Messages for the user about skipped rows, dropped columns and merged labels.
    """

    def __init__(
        self,
        path: str | Path,
        label: str | None = None,
        *,
        context: str | None = None,
        columns: Mapping[str, str] | None = None,
        ignore: Collection[str] = (),
        text: Collection[str] = (),
        encoders: Mapping[str, Encoder] | None = None,
        model_columns: Mapping[str, str] | None = None,
        keep: Sequence[str] = (),
        decimal: str | None = None,
        date_order: str | None = None,
        encoding: str = "utf-8",
        progress: Callable[[int], object] = lambda row_count: None,
    ) -> None:
        self.path = Path(path)
        self.label = label
        self.context = context
        self.declared_kinds: dict[str, str] = {}
        user_kinds = {**(columns or {}), **dict.fromkeys(text, "exact"), **dict.fromkeys(ignore, "ignore")}
        self._user_kinds = {str(name): kind for name, kind in parse_declared_kinds(user_kinds).items()}
        self._model_columns = model_columns
        self._encoding = encoding
        self._encoders: dict[str, Encoder | None] = dict(encoders or {})
        self._allowed_styles = {*(decimal or DECIMAL_MARKS), *([date_order] if date_order else DATE_ORDERS)}
        self._column_names: dict[str, None] = {}
        """An ordered set."""
        self._feature_columns: dict[str, FeatureColumn] = {}
        self._label_column = LabelColumn()
        self._context_runs: list[tuple[int, str]] = []
        """The first row index and the value of each run of the context column."""
        self._row_count = 0
        self._unlabelled_count = 0
        self._end_row_index = 0

        with self._translate_errors():
            self._reader = self._create_reader([name for name in (label, context, *(model_columns or ())) if name])
            self._scan_file(progress)
        self.notes = self._reader.notes
        if not self._row_count:
            raise FileError(f"{self.path} has no {'labelled ' if label else ''}rows")
        self._object_names = {name for name, kind in self.columns.items() if kind == "object"}
        self._require_configured_columns()
        self._passthrough_columns = [self._resolve_column_name(name) for name in keep]
        self._resolve_features()
        self._resolve_labels()

    def __len__(self) -> int:
        return self._row_count

    @property
    def columns(self) -> dict[str, str | None]:
        """Each feature's kind: number, date, category, text, vector or object. None for an empty model column."""
        return {column.name: column.kind for column in self._feature_columns.values()}

    @property
    def category_columns(self) -> list[str]:
        """The features that are categories and are not also read as numbers."""
        columns = self._feature_columns.values()
        return [column.name for column in columns if column.kind == "category" and not column.is_dual]

    @property
    def absent_model_columns(self) -> list[str]:
        """The `model_columns` that the file lacks and that have no declared kind. An object's fields stand for it."""
        present_names = self.columns.keys() | self.declared_kinds.keys()
        names = [name for name, kind in (self._model_columns or {}).items() if kind != "object"]
        return sorted(name for name in names if name not in present_names and not self._is_object_field(name))

    @property
    def classes(self) -> list[Any]:
        return self._label_column.classes

    def _create_reader(self, requested_columns: list[str]) -> FileReader:
        if is_image_directory(self.path):
            image_column = self._find_image_column()
            self._encoders.setdefault(image_column, None)
            return ImageDirectoryReader(
                self.path, self._encoding, requested_columns, image_column, is_labelled=bool(self.label)
            )
        if self.path.is_dir():
            return ParquetReader(self.path, self._encoding, requested_columns)
        if not self.path.is_file():
            cause = "is not a regular file; it is read more than once" if self.path.exists() else "does not exist"
            raise FileError(f"{self.path} {cause}")
        file_name = Path(self.path.name.lower())
        if file_name.suffix in COMPRESSION_BY_EXTENSION:
            file_name = file_name.with_suffix("")
        extension = file_name.suffix or ".csv"
        if extension not in READER_BY_EXTENSION:
            raise FileError(
                f"{self.path}: cannot read {extension} files; save it as one of {', '.join(READER_BY_EXTENSION)}"
            )
        return READER_BY_EXTENSION[extension](self.path, self._encoding, requested_columns)

    def _find_image_column(self) -> str:
        for name, encoder in self._encoders.items():
            if encoder and encoder.backbone.input_type == "image":
                return name
        return "image"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert decoding and I/O errors to FileError."""
        try:
            yield
        except UnicodeError as error:
            raise FileError(
                f"{self.path} is not {self._encoding} text ({getattr(error, 'reason', error)}); save it as "
                '"CSV UTF-8", or name its encoding, such as --encoding cp1252 or --encoding utf-16'
            ) from error
        except (OSError, LookupError, pa.ArrowException) as error:
            raise FileError(f"{self.path} cannot be read: {error}") from error

    def _resolve_column_name(self, name: str) -> str:
        """Return the name of the file's column that matches `name`, or raise FileError."""
        if name in self._column_names:
            return name
        matches = match_column_names([name], self._column_names)
        if name not in matches:
            listing = ", ".join(map(repr, list(self._column_names)[:_MAX_LISTED_COLUMNS]))
            if len(self._column_names) > _MAX_LISTED_COLUMNS:
                listing += ", ..."
            problem = f"{self.path} has no column {name!r}; its columns are {listing}"
            raise FileError("\n".join([problem, *self._reader.notes]))
        return matches[name]

    def _is_object_field(self, name: str) -> bool:
        """Whether the model extracts the column `name` from a column of JSON strings, lists of objects or maps."""
        return not self._object_names.isdisjoint(_list_parent_names(name))

    def _require_configured_columns(self) -> None:
        """Raise FileError if a column that has a declared kind or an encoder is not in the file."""
        for name, kind in self._user_kinds.items():
            is_nested_object = any(declared_name.startswith(f"{name}.") for declared_name in self.declared_kinds)
            if self._is_object_field(name):
                self.declared_kinds[name] = kind
            elif not is_nested_object:
                self._resolve_column_name(name)
        if self._model_columns is None:
            for name in self._encoders:
                self._resolve_column_name(name)

    def _iter_nonblank_chunks(self) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield the file indices of the rows that remain, and each chunk without its blank and unlabelled rows."""
        self._unlabelled_count = 0
        start = 0
        for table in self._reader.iter_chunks():
            column_names = table.column_names
            self._register_columns(column_names)
            row_indices = np.arange(start, start + len(table))
            start += len(table)
            is_retained = _compute_nonblank_mask(table, [self.label] if self.label else column_names)
            if not is_retained.all():
                self._unlabelled_count += int(_compute_nonblank_mask(table.filter(~is_retained), column_names).sum())
                row_indices = row_indices[is_retained]
                table = table.filter(is_retained)
            if len(row_indices):
                yield row_indices, table

    def _register_columns(self, names: list[str]) -> None:
        """Add the columns in `names` that are new, and match the configured names against all columns so far."""
        new_names = [name for name in names if name not in self._column_names]
        if not new_names:
            return
        self._column_names.update(dict.fromkeys(new_names))
        if self.label:
            self.label = self._resolve_column_name(self.label)
        if self.context:
            self.context = self._resolve_column_name(self.context)
        self.declared_kinds = self._match_declared_kinds()
        self._add_feature_columns(new_names)

    def _match_declared_kinds(self) -> dict[str, str]:
        """Return the declared kinds under the file's column names. Ignoring an object ignores its nested fields."""
        matches = match_column_names(self._user_kinds, self._column_names)
        kinds = {file_name: self._user_kinds[user_name] for user_name, file_name in matches.items()}
        ignored_prefixes = tuple(f"{name}." for name, kind in self._user_kinds.items() if kind == "ignored")
        return kinds | {name: "ignored" for name in self._column_names if name.startswith(ignored_prefixes)}

    def _add_feature_columns(self, new_names: list[str]) -> None:
        non_feature_names = {self.label, self.context, *(self._reader.index_columns - self.declared_kinds.keys())}
        model_kinds = self._model_columns or {}
        parent_names = {parent_name for name in model_kinds for parent_name in _list_parent_names(name)}
        feature_names = self._column_names if self._model_columns is None else parent_names | model_kinds.keys()
        for name, feature_name in match_column_names(new_names, feature_names).items():
            kind = self.declared_kinds.get(name, model_kinds.get(feature_name))
            another_column_matches_exactly = feature_name != name and feature_name in self._column_names
            if name in non_feature_names or kind == "ignored" or another_column_matches_exactly:
                continue
            self._feature_columns[name] = FeatureColumn(feature_name, kind, self._allowed_styles)
            for encoded_name in match_column_names(self._encoders, [feature_name]):
                self._feature_columns[name] = EncodedColumn(encoded_name, self._encoders[encoded_name])

    def _scan_file(self, progress: Callable[[int], object]) -> None:
        for row_indices, table in self._iter_nonblank_chunks():
            for name in table.column_names:
                try:
                    self._scan_column(name, get_column_array(table, name))
                except InvalidValueError as error:
                    location = self._reader.format_location(row_indices[error.row_index])
                    raise self._reader.make_error(location, f"column {name!r} {error}") from None
            if self.label:
                self._scan_labels(get_column_array(table, self.label).cast(pa.string()))
            if self.context:
                self._scan_contexts(row_indices, get_column_array(table, self.context).cast(pa.string()))
            self._row_count += len(row_indices)
            self._end_row_index = row_indices[-1] + 1
            progress(self._row_count)

    def _scan_column(self, name: str, values: pa.Array) -> None:
        if name in self._feature_columns:
            self._feature_columns[name].scan_values(values, name in self._reader.unquoted_columns)
        elif name in (self.label, self.context) and _contains_lists(values):
            raise InvalidValueError(0, "must hold one value in each row, not a list")

    def _scan_labels(self, labels: pa.Array) -> None:
        self._label_column.scan_values(labels)
        if len(self._label_column.literal_counts) > MAX_CLASSES:
            prefix = "The target is numeric. " if parse_label_literals(self._label_column.literal_counts) else ""
            raise FileError(
                f"{prefix}{self.path}: column {self.label!r} has more than {MAX_CLASSES:,} different values; "
                "the label must be a class, not a measurement or an identifier"
            )

    def _scan_contexts(self, row_indices: np.ndarray, values: pa.Array) -> None:
        runs = pc.run_end_encode(values)
        for start, value in zip([0, *runs.run_ends.to_pylist()], runs.values.to_pylist(), strict=False):
            name = normalize_text(value or "")
            # A blank continues the current run, because spreadsheets export merged cells as blanks.
            if self._context_runs and name in ("", self._context_runs[-1][1]):
                continue
            self._context_runs.append((row_indices[start], name or "(blank)"))
            if len(self._context_runs) > MAX_CONTEXTS:
                raise self._reader.make_error(
                    self._reader.format_location(row_indices[start]),
                    f"column {self.context!r} has changed {MAX_CONTEXTS} times; a context is a contiguous run of rows, "
                    "so sort the file by that column or choose a coarser one",
                )

    def _resolve_features(self) -> None:
        """Resolve ambiguous styles from the other columns or the reader's default, and drop unused columns."""
        established_styles = {
            column.candidate_styles[0] for column in self._feature_columns.values() if len(column.candidate_styles) == 1
        }
        default_styles = [self._reader.default_decimal_mark]
        for name, column in list(self._feature_columns.items()):
            if not column.resolve_style(established_styles) and not column.resolve_style(default_styles):
                option = "--date-order day or month" if column.kind == "date" else "--decimal . or --decimal ,"
                raise FileError(
                    f"{self.path}: {column.ambiguous_value!r} in column {name!r} can be read two ways; pass {option}"
                )
            if self._model_columns is None:
                self.notes += _describe_column(name, column)
                is_used = column.kind is not None
            else:
                is_used = column.name in self._model_columns or column.kind == "object"
            if not is_used:
                del self._feature_columns[name]
        if not self._feature_columns:
            problem = "none of the model's columns" if self._model_columns else "no column to learn from"
            raise FileError(" ".join([f"{self.path} has {problem}.", *self.notes]))

    def _resolve_labels(self) -> None:
        if not self.label:
            return
        if self.declared_kinds.get(self.label) != "exact":
            merged_literals = self._label_column.resolve_classes(self.label in self._reader.unquoted_columns)
            if merged_literals:
                examples = ", ".join(f"{literal!r} as {label!r}" for literal, label in merged_literals[:5])
                self.notes.append(f"In the labels, read {examples}. --text {self.label!r} keeps them distinct.")
            self._row_count -= self._label_column.unlabelled_count
        if not self._row_count:
            raise FileError(f"{self.path} has no labelled rows")
        if skipped_count := self._unlabelled_count + self._label_column.unlabelled_count:
            self.notes.append(f"Skipped {skipped_count:,} row(s) with no label.")


def get_column_array(table: pa.Table, name: str) -> pa.Array:
    """Return a column as one contiguous array."""
    column = table.column(name)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _describe_column(name: str, column: FeatureColumn) -> list[str]:
    """Return a note if the column is read in a way that the user may not expect."""
    if column.kind is None:
        return [f"Column {name!r} was left out: it is empty."]
    if column.is_serial_date:
        return [f"Column {name!r} was read as a spreadsheet's serial dates."]
    if column.non_numeric_value is not None:
        return [f"Column {name!r} was read as categories, because {column.non_numeric_value!r} is not a number."]
    return []


def _list_parent_names(name: str) -> list[str]:
    """Return the names of the objects that contain the flattened column `name`: `a` and `a.b` for `a.b.c`."""
    return [name[:index] for index, character in enumerate(name) if character == "."]


def _contains_lists(values: pa.Array) -> bool:
    if values.type != pa.string():
        return bool(pa.types.is_nested(values.type))
    candidates = values.filter(pc.starts_with(values, "[")).unique().to_pylist()
    return any(parse_json_list(text) is not None for text in candidates)


def _compute_nonblank_mask(table: pa.Table, names: Iterable[str]) -> np.ndarray:
    """Return a mask of shape (n_rows,) of the rows that have a non-blank value in any of the columns in `names`."""
    mask = np.zeros(len(table), bool)
    for name in names:
        values = get_column_array(table, name)
        if values.null_count == len(values):
            continue
        if values.type == pa.string():
            mask |= np.asarray(pc.not_equal(pc.utf8_trim_whitespace(values), "").fill_null(False))
        else:
            mask |= np.asarray(values.is_valid())
        if mask.all():
            break
    return mask
