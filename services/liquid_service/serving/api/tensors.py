"""Tensors of the Open Inference Protocol v2, in JSON or in the binary tensor data extension."""

import math
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import simdjson

from liquid_service.errors import RejectedError
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.message_types import MAX_TEXT_LENGTH
from liquid_stream import Rows
from liquid_stream.encoders.images import is_image
from liquid_stream.parsing.rows_builder import has_large_integers
from liquid_stream.parsing.values import has_large_magnitude

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"
]  # fmt: skip
Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]

_DTYPE_BY_DATATYPE: dict[Datatype, str] = {
    "BOOL": "?",
    "UINT8": "<u1",
    "UINT16": "<u2",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "INT8": "<i1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
}
_DATATYPE_BY_DTYPE = {np.dtype(dtype): datatype for datatype, dtype in _DTYPE_BY_DATATYPE.items()}
_LENGTH_PREFIX_BYTES = 4
"""In binary BYTES data, each element is preceded by its length as a little-endian integer of this size."""


class TensorParameters(msgspec.Struct, omit_defaults=True):
    binary_data_size: Size | None = None
    binary_data: bool | None = None


class Tensor(msgspec.Struct, omit_defaults=True):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=8)]
    datatype: Datatype
    parameters: TensorParameters | None = None
    data: list[Any] | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None


class RawTensor(Tensor):
    """A tensor whose JSON `data` is decoded lazily."""

    data: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]

    def decode_matrix(self, binary_data: bytes) -> np.ndarray:
        """Decode the values into an array of shape (shape[0], prod(shape[1:])). BYTES gives the dtype `object`."""
        try:
            if self.binary_size is None:
                values = self._decode_json_values()
                if self.datatype in ("INT64", "UINT64") and has_large_magnitude(values):  # floats have rounded them
                    values = np.array(msgspec.json.decode(self.data), object)
            elif self.datatype == "BYTES":
                values = _unpack_strings(binary_data, math.prod(self.shape))
            else:
                values = np.frombuffer(binary_data, _DTYPE_BY_DATATYPE[self.datatype])
            return values.reshape(self.shape[0], math.prod(self.shape[1:]))
        except (ValueError, OverflowError) as error:
            raise RejectedError(f"the input {self.name!r} does not fit its shape and datatype: {error}") from None

    def _decode_json_values(self) -> np.ndarray:
        element_type: Any = {"BYTES": str, "BOOL": bool}.get(self.datatype, float)
        if element_type is float:
            encoded_data = bytes(self.data)
            is_flat_list = encoded_data.rfind(b"[") == 0
            if is_flat_list:  # fast path: simdjson creates no Python object per number
                with suppress(TypeError, ValueError, RuntimeError):
                    json_array: Any = simdjson.Parser().parse(encoded_data)
                    return np.frombuffer(json_array.as_buffer(of_type="d"))
        nested_values = msgspec.json.decode(self.data, type=list | None)
        if nested_values is None:
            raise ValueError('it has no "data"')
        flat_values = msgspec.convert(np.array(nested_values, object).ravel().tolist(), list[element_type | None])
        return np.array(flat_values, object if element_type is str else float)


def decode_tensor_rows(
    inputs: list[RawTensor],
    binary_data: bytes,
    features_parameter: str | None,
    column_kinds: dict[Hashable, str],
    limits: MessageLimits,
) -> Rows:
    """Decode the input tensors of a request into rows.

    Parameters
    ----------
    inputs
        The tensors, whose first dimension is the number of rows.
    binary_data
        The bytes that follow the request's JSON: the concatenated data of the binary tensors.
    features_parameter
        The request parameter `features`, a comma-separated name for every column, or None.
    column_kinds
        The kind of each column that the model knows.
    limits
        The limits on the number of rows and features.
    """
    row_counts = {tensor.shape[0] for tensor in inputs}
    if len(row_counts) != 1:
        raise RejectedError('"inputs" needs at least one tensor, and the same first dimension in all')
    widths = [math.prod(tensor.shape[1:]) for tensor in inputs]
    limits.check_shape(row_counts.pop(), sum(widths))
    if sum(tensor.binary_size or 0 for tensor in inputs) != len(binary_data):
        raise RejectedError("the binary_data_size of the inputs does not add up to the bytes after the JSON")

    # A tensor that has the name of a list column is a single column, regardless of its width.
    list_column_flags = [
        features_parameter is None and column_kinds.get(tensor.name) in ("vector", "text") for tensor in inputs
    ]
    column_counts = tuple(
        (tensor.name, 1 if is_list_column else width)
        for tensor, is_list_column, width in zip(inputs, list_column_flags, widths, strict=True)
    )
    feature_names = _build_feature_names(column_counts, features_parameter)
    if column_kinds.keys().isdisjoint(feature_names):
        raise RejectedError(
            f"the model knows none of the features {list(feature_names[:3])}: "
            'name each input after its feature, or list the names in the parameter "features"'
        )

    matrices = _decode_matrices(inputs, binary_data)
    are_plain_numbers = all(matrix.dtype != object and not has_large_integers(matrix) for matrix in matrices)
    if are_plain_numbers and not any(list_column_flags):
        if len(matrices) == 1:
            return Rows(feature_names, matrices[0])
        common_dtype = np.result_type(np.float32, *{matrix.dtype for matrix in matrices})
        return Rows(feature_names, np.hstack(matrices, dtype=common_dtype))
    columns = []
    for matrix, is_list_column in zip(matrices, list_column_flags, strict=True):
        if is_list_column and matrix.shape[1] > 1:
            columns.append(list(matrix))
        else:
            columns.extend(matrix.T.tolist())
    return Rows.from_input([dict(zip(feature_names, row, strict=True)) for row in zip(*columns, strict=True)])


def _decode_matrices(inputs: list[RawTensor], binary_data: bytes) -> list[np.ndarray]:
    matrices = []
    start = 0
    for tensor in inputs:
        end = start + (tensor.binary_size or 0)
        matrices.append(tensor.decode_matrix(binary_data[start:end]))
        start = end
    return matrices


@lru_cache(1)
def _build_feature_names(column_counts: tuple[tuple[str, int], ...], features_parameter: str | None) -> tuple[str, ...]:
    """Return a name for every column, from the name and number of columns of each tensor."""
    if features_parameter is not None:
        feature_names = tuple(name.strip() for name in features_parameter.split(","))
    elif any(len(name) > MAX_TEXT_LENGTH for name, _ in column_counts):
        raise RejectedError(f"the name of an input is over {MAX_TEXT_LENGTH} characters", "limit")
    else:
        feature_names = tuple(
            name if column_count == 1 else f"{name}{index}"
            for name, column_count in column_counts
            for index in range(column_count)
        )
    total_column_count = sum(column_count for _, column_count in column_counts)
    if len(feature_names) != total_column_count or len(set(feature_names)) != total_column_count:
        raise RejectedError(f"the {total_column_count} columns of the inputs need as many different feature names")
    return feature_names


def get_datatype(values: np.ndarray) -> Datatype:
    return _DATATYPE_BY_DTYPE.get(values.dtype, "BYTES")


def encode_output_tensor(name: str, values: np.ndarray, is_binary: bool) -> tuple[Tensor, bytes]:
    """Encode `values` as a tensor and the binary data that follows the JSON, which is empty unless `is_binary`."""
    datatype = get_datatype(values)
    shape = list(values.shape)
    if not is_binary:
        return Tensor(name, shape, datatype, data=values.ravel().tolist()), b""
    binary_data = _pack_strings(values.tolist()) if datatype == "BYTES" else values.tobytes()
    return Tensor(name, shape, datatype, TensorParameters(binary_data_size=len(binary_data))), binary_data


def _pack_strings(strings: list[str]) -> bytes:
    elements = map(str.encode, strings)
    return b"".join(len(element).to_bytes(_LENGTH_PREFIX_BYTES, "little") + element for element in elements)


def _unpack_strings(binary_data: bytes, max_count: int) -> np.ndarray:
    """Split length-prefixed elements. An image remains `bytes`, and any other element is decoded as UTF-8."""
    elements: list[str | bytes] = []
    end = 0
    while end < len(binary_data) and len(elements) < max_count:
        start = end + _LENGTH_PREFIX_BYTES
        end = start + int.from_bytes(binary_data[end:start], "little")
        element = binary_data[start:end]
        elements.append(element if is_image(element) else element.decode())
    if end != len(binary_data):
        raise ValueError("the lengths of its strings do not add up to binary_data_size")
    return np.array(elements, object)
