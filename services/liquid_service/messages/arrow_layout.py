"""Locate the buffers of an Arrow record batch.

PyArrow does not expose their offsets, so they are read from the FlatBuffers tables that Arrow's Message.fbs and
File.fbs define. A field's index is its position in the table's definition.
"""

import struct
from typing import NamedTuple

import numpy as np

_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3


class RecordBatchLayout(NamedTuple):
    row_count: int
    field_nodes: np.ndarray
    """The length and null count of each column, of shape (n_fields, 2)."""
    buffers: np.ndarray
    """The offset in the body and the size of each buffer, in bytes, of shape (n_buffers, 2)."""
    is_compressed: bool

    def compute_uncompressed_bytes(self, body: memoryview) -> int:
        """Return the size of `body` after decompression. A compressed buffer starts with that size, or with -1."""
        if not self.is_compressed:
            return len(body)
        return sum(
            max(size, struct.unpack_from("<q", body, offset)[0]) for offset, size in self.buffers.tolist() if size
        )


class _Flatbuffer(NamedTuple):
    """A minimal FlatBuffers reader. A position is a byte index in `data`, or None for an absent field."""

    data: memoryview

    def read_integer(self, struct_format: str, position: int | None) -> int:
        return 0 if position is None else struct.unpack_from(f"<{struct_format}", self.data, position)[0]

    def find_field(self, table_position: int, field_index: int) -> int | None:
        vtable_position = table_position - self.read_integer("i", table_position)
        slot_offset = 4 + 2 * field_index
        if slot_offset >= self.read_integer("H", vtable_position):
            return None
        field_offset = self.read_integer("H", vtable_position + slot_offset)
        return table_position + field_offset if field_offset else None

    def resolve_offset(self, position: int | None) -> int:
        """Return the position that the offset at `position` points to."""
        if position is None:
            raise ValueError("a record batch lacks a required field")
        return position + self.read_integer("I", position)

    def read_struct_vector(self, position: int | None, width: int) -> np.ndarray:
        """Read a vector of structs that consist of `width` 64-bit integers, as shape (n_structs, width)."""
        if position is None:
            return np.zeros((0, width), np.int64)
        vector_position = self.resolve_offset(position)
        struct_count = self.read_integer("I", vector_position)
        return np.frombuffer(self.data, "<i8", width * struct_count, vector_position + 4).reshape(-1, width)


def parse_batch_layout(metadata: memoryview) -> RecordBatchLayout | None:
    """Parse the metadata of a record batch or dictionary batch. Return None for other messages, such as a schema."""
    buffer = _Flatbuffer(metadata)
    message = buffer.resolve_offset(0)
    header_type = buffer.read_integer("B", buffer.find_field(message, 1))
    if header_type not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return None
    batch = buffer.resolve_offset(buffer.find_field(message, 2))
    if header_type == _DICTIONARY_BATCH:
        batch = buffer.resolve_offset(buffer.find_field(batch, 1))
    return RecordBatchLayout(
        row_count=buffer.read_integer("q", buffer.find_field(batch, 0)),
        field_nodes=buffer.read_struct_vector(buffer.find_field(batch, 1), 2),
        buffers=buffer.read_struct_vector(buffer.find_field(batch, 2), 2),
        is_compressed=buffer.find_field(batch, 3) is not None,
    )


def read_batch_offsets(file: bytes) -> list[int]:
    """Return the byte offsets of the dictionary batches and record batches that the footer of an Arrow file lists."""
    footer_size = int.from_bytes(file[-10:-6], "little")  # followed by the 6-byte magic string
    buffer = _Flatbuffer(memoryview(file)[-10 - footer_size : -10])
    footer = buffer.resolve_offset(0)
    dictionary_blocks = buffer.read_struct_vector(buffer.find_field(footer, 2), 3)
    record_batch_blocks = buffer.read_struct_vector(buffer.find_field(footer, 3), 3)
    return dictionary_blocks[:, 0].tolist() + record_batch_blocks[:, 0].tolist()
