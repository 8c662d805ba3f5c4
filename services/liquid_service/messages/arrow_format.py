"""Decode messages in the Arrow IPC stream and file formats.

The schema's metadata may name the `label` column (default "y") and the `ids` and `weights` columns, and may set
`observe` to "true".
"""

import struct
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liquid_service.errors import RejectedError
from liquid_service.messages.arrow_layout import RecordBatchLayout, parse_batch_layout, read_batch_offsets
from liquid_service.messages.json_values import to_json_value
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.message_types import Id, Label, MessageFields, Weight
from liquid_stream import InputError, Rows
from liquid_stream.parsing.dataframes import get_pandas_index_columns, is_arrow_list
from liquid_stream.parsing.hashing import MAX_NESTING_DEPTH

_STREAM_MAGIC = b"\xff\xff\xff\xff"
_FILE_MAGIC = b"ARROW1"
_NUMERIC_TYPES = {pa.type_for_alias(name) for name in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")}


def is_arrow(body: bytes) -> bool:
    return body.startswith((_STREAM_MAGIC, _FILE_MAGIC))


class _ParsedSchema:
    """A validated Arrow schema, with the role of each column.

    Attributes
    ----------
    serialized_schema
        The schema message with which the stream starts. It is empty for the file format.
    label_column, id_column, weight_column
        The name of the column with that role, or None.
    feature_columns
        The names of the other columns, except for a pandas index.
    is_numeric
        Whether there are features and all have one of `_NUMERIC_TYPES`.
    block_dtype
        The dtype of the features if they share one numeric type and only the label follows them, and otherwise None.
    """

    def __init__(self, schema: pa.Schema, serialized_schema: bytes) -> None:
        self.schema = schema
        self.serialized_schema = serialized_schema
        names = schema.names
        if len(set(names)) < len(names):
            raise RejectedError("the Arrow table has two columns of the same name")
        for field in schema:
            if not _is_supported_type(field.type, MAX_NESTING_DEPTH):
                raise RejectedError(f"the column {field.name!r} has the unsupported type {field.type}")

        metadata = {key.decode(): value for key, value in (schema.metadata or {}).items() if key.isascii()}
        self.observe = msgspec.convert(metadata.get("observe", b"false").decode(), bool, strict=False)
        label_name = metadata.get("label", b"y").decode()
        self.label_column = label_name if label_name in names else None
        self.label_type = None if self.label_column is None else schema.field(self.label_column).type
        self.id_column = metadata["ids"].decode() if "ids" in metadata else None
        self.weight_column = metadata["weights"].decode() if "weights" in metadata else None
        if missing_names := {self.id_column, self.weight_column} - {None, *names}:
            raise RejectedError(f"the schema's metadata names the column {missing_names.pop()!r}, which is missing")

        non_features = {self.label_column, self.id_column, self.weight_column, *get_pandas_index_columns(schema)}
        self.feature_columns = tuple(name for name in names if name not in non_features)
        feature_types = {field.type for field, name in zip(schema, names, strict=True) if name not in non_features}
        self.is_numeric = bool(feature_types) and feature_types <= _NUMERIC_TYPES
        label_names = [] if self.label_column is None else [self.label_column]
        self.block_dtype: np.dtype | None = None
        if self.is_numeric and len(feature_types) == 1 and names == [*self.feature_columns, *label_names]:
            self.block_dtype = np.dtype(feature_types.pop().to_pandas_dtype())


class ArrowFormat:
    def __init__(self, limits: MessageLimits) -> None:
        self._limits = limits
        self._cached_schema: _ParsedSchema | None = None

    def read_fields(self, body: bytes) -> MessageFields:
        try:
            return self._read_file(body) if body.startswith(_FILE_MAGIC) else self._read_stream(body)
        except RejectedError, InputError:
            raise
        except msgspec.ValidationError as error:
            raise RejectedError(f'in the labels, the ids, the weights or "observe": {error}') from None
        except (pa.ArrowException, OSError, EOFError, ValueError, TypeError, OverflowError, struct.error) as error:
            raise RejectedError(f"the message is not valid Arrow IPC: {error}", "malformed") from None

    def _read_stream(self, body: bytes) -> MessageFields:
        parsed_schema = self._cached_schema
        # The schema is cached, because parsing that of a wide table costs more than learning its rows.
        if parsed_schema is None or not body.startswith(parsed_schema.serialized_schema):
            schema = pa.ipc.read_schema(pa.py_buffer(body))
            self._limits.check_shape(0, len(schema) - 2)
            schema_end = 8 + int.from_bytes(body[4:8], "little")
            parsed_schema = _ParsedSchema(schema, body[:schema_end])
            self._cached_schema = parsed_schema
        source = pa.BufferReader(pa.py_buffer(body)[len(parsed_schema.serialized_schema) :])
        batches = self._scan_batches(pa.ipc.MessageReader.open_stream(source))
        if source.tell() < source.size():
            raise ValueError("bytes follow the end of the stream")
        if len(batches) == 1:
            fields = self._read_block(parsed_schema, *batches[0])
            if fields is not None:
                return fields
        return self._read_table(parsed_schema, pa.ipc.open_stream(body).read_all())

    def _read_file(self, body: bytes) -> MessageFields:
        """Locate the batches through the footer, because not every writer puts a well-formed stream before it."""
        reader = pa.ipc.open_file(body)
        self._limits.check_shape(0, len(reader.schema) - 2)
        parsed_schema = _ParsedSchema(reader.schema, b"")
        self._scan_batches(pa.ipc.read_message(pa.py_buffer(body)[offset:]) for offset in read_batch_offsets(body))
        return self._read_table(parsed_schema, reader.read_all())

    def _scan_batches(self, messages: Iterable[pa.ipc.Message]) -> list[tuple[RecordBatchLayout, memoryview]]:
        """Return the layout and body of each batch, and check their uncompressed size before anything is decoded."""
        batches = []
        byte_count = 0
        value_count = 0.0
        for message in messages:
            layout = parse_batch_layout(memoryview(message.metadata))
            if layout is None:
                raise ValueError("it has a second schema")
            batch_body = memoryview(message.body)
            batches.append((layout, batch_body))
            byte_count += layout.compute_uncompressed_bytes(batch_body)
            value_count += layout.field_nodes[:, 0].sum(dtype=float)
            self._limits.check_size(max(byte_count, int(value_count)), "the unpacked message")
            if len(batches) > self._limits.max_rows:
                self._limits.check_shape(len(batches), 1)
        return batches

    def _read_block(
        self, parsed_schema: _ParsedSchema, layout: RecordBatchLayout, batch_body: memoryview
    ) -> MessageFields | None:
        """View the features as one matrix without copying. Return None unless they are evenly spaced and non-null."""
        dtype = parsed_schema.block_dtype
        names = parsed_schema.feature_columns
        feature_count = len(names)
        row_count = layout.row_count
        if dtype is None or layout.is_compressed or row_count <= 0:
            return None
        if len(layout.field_nodes) != len(parsed_schema.schema) or (layout.field_nodes != (row_count, 0)).any():
            return None
        # Each column has a validity buffer, then a value buffer.
        offsets, sizes = layout.buffers[1 : 2 * feature_count : 2].T
        if len(offsets) < feature_count or sizes.min() < row_count * dtype.itemsize:
            return None
        column_stride = int(offsets[1] - offsets[0]) if feature_count > 1 else 0
        if column_stride < 0 or (np.diff(offsets) != column_stride).any():
            return None
        self._limits.check_shape(row_count, feature_count)
        strides = (dtype.itemsize, column_stride)
        values = np.ndarray((row_count, feature_count), dtype, batch_body, int(offsets[0]), strides)

        y = None
        if parsed_schema.label_type is not None:
            body_buffer = pa.py_buffer(batch_body)
            label_extents = layout.buffers[2 * feature_count + 1 :].tolist()
            label_buffers = [body_buffer.slice(offset, size) for offset, size in label_extents]
            labels = pa.Array.from_buffers(parsed_schema.label_type, row_count, [None, *label_buffers])
            labels.validate(full=True)
            y = _convert_column(labels, Label)

        def get_json_rows() -> list[dict[str, float]]:
            return [dict(zip(names, row, strict=True)) for row in values.tolist()]

        return MessageFields(Rows(names, values), y, observe=parsed_schema.observe, get_json_rows=get_json_rows)

    def _read_table(self, parsed_schema: _ParsedSchema, table: pa.Table) -> MessageFields:
        self._limits.check_shape(table.num_rows, len(parsed_schema.feature_columns))
        table.validate(full=True)
        if parsed_schema.is_numeric:
            names = (parsed_schema.label_column, parsed_schema.id_column, parsed_schema.weight_column)
            columns_to_measure = [table[name] for name in names if name is not None]
        else:
            columns_to_measure = table.columns
        text_bytes = sum(_compute_text_bytes(chunk) for column in columns_to_measure for chunk in column.chunks)
        self._limits.check_size(text_bytes, "the unpacked text")

        def convert_optional_column(name: str | None, value_type: Any) -> Any:
            return None if name is None else _convert_column(table[name], value_type)

        y = convert_optional_column(parsed_schema.label_column, Label)
        ids = convert_optional_column(parsed_schema.id_column, Id)
        w = convert_optional_column(parsed_schema.weight_column, Weight)
        features = table.select(parsed_schema.feature_columns)
        return MessageFields(
            rows=Rows.from_input(features) if parsed_schema.feature_columns else None,
            y=y,
            ids=ids,
            observe=parsed_schema.observe,
            w=w,
            get_json_rows=lambda: to_json_value(features.to_pylist(maps_as_pydicts="lossy")),
        )


def _convert_column(column: Any, value_type: Any) -> Any:
    return msgspec.convert(column.to_pylist(), list[value_type])


def _is_supported_type(data_type: pa.DataType, max_depth: int) -> bool:
    """Unions, list views and run-end encoding are unsupported, because a few bytes can expand to any size."""
    if pa.types.is_dictionary(data_type):
        return not data_type.value_type.num_fields
    if not data_type.num_fields:
        return True
    if not max_depth or not (is_arrow_list(data_type) or pa.types.is_struct(data_type) or pa.types.is_map(data_type)):
        return False
    return all(_is_supported_type(data_type.field(i).type, max_depth - 1) for i in range(data_type.num_fields))


def _compute_text_bytes(array: pa.Array) -> int:
    """Return the total size of the strings in dictionary and view arrays after each value has been materialized."""
    if array.type.num_fields:
        children = array.flatten() if pa.types.is_struct(array.type) else [array.values]
        return sum(map(_compute_text_bytes, children))
    if pa.types.is_dictionary(array.type):
        return int(_compute_value_lengths(array.dictionary)[array.indices.drop_null().to_numpy()].sum())
    return int(_compute_value_lengths(array).sum()) if _is_view_type(array.type) else 0


def _is_view_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type)


def _compute_value_lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each value in bytes, or zeros if `array` is not of a string or binary type."""
    if len(array) and _is_view_type(array.type):  # a view is 16 bytes, and starts with its length
        return np.frombuffer(array.buffers()[1], "<u4", 4 * len(array))[::4].astype(np.int64)
    try:
        return pc.binary_length(array).fill_null(0).to_numpy()
    except pa.ArrowNotImplementedError:
        return np.zeros(len(array), np.int64)
