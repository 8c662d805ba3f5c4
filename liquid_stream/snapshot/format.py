"""The snapshot format: nested data with arrays, checksummed, versioned, and loaded without running any code.

bytes 0-7    "LIQUID", then the format version as a big-endian 16-bit number
bytes 8-39   SHA-256 of bytes 0-7 and of everything from byte 40 on
bytes 40-47  the length of the first section, as a big-endian 64-bit number
section 1    JSON {"model": ..., "extra": ...}, in which {"$array": name} stands for an array
section 2    the arrays, in the safetensors format

From format 3 on, each section is one Zstandard frame.
"""

import hashlib
import json
import os
import struct
import sys
import tempfile
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..errors import SnapshotError
from ..numerics.arrays import Array
from .migrations import MIGRATIONS

FORMAT_VERSION = 3
_MAGIC = b"LIQUID"
_COMPRESSION_LEVEL = 1
_HEADER = struct.Struct(">6sH32sQ")


def pack_snapshot(model: dict[str, Any], extra: dict[str, Any]) -> bytes:
    """Serialize a model's state, which may contain arrays, and the JSON object `extra`."""
    arrays: dict[str, Array] = {}

    def encode_numpy(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise SnapshotError(f"a snapshot cannot hold a {type(value).__name__}")
        name = str(len(arrays))
        arrays[name] = np.require(value, requirements="C")
        return {"$array": name}

    text = f'{{"model": {json.dumps(model, default=encode_numpy)}, "extra": {json.dumps(extra)}}}'.encode()
    sections = [zstd.compress(section, _COMPRESSION_LEVEL) for section in (text, safetensors.numpy.save(arrays))]
    parts = [len(sections[0]).to_bytes(8), *sections]
    prefix = _MAGIC + FORMAT_VERSION.to_bytes(2)
    return b"".join([prefix, _compute_checksum(prefix, *parts), *parts])


def unpack_snapshot(data: bytes) -> dict[str, Any]:
    """Return the model's state, migrated to the current format."""
    document, arrays_offset, version = _parse_document(data)
    arrays = safetensors.numpy.load(_decompress_section(data[arrays_offset:], version))

    def resolve_arrays(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_arrays(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            return arrays[value["$array"]].copy()
        return {key: resolve_arrays(item) for key, item in value.items()}

    state = dict(resolve_arrays(document["model"]))
    for old_version in range(version, FORMAT_VERSION):
        MIGRATIONS[old_version](state)
    return state


def read_extra(data: bytes) -> dict[str, Any]:
    """Return the JSON object that was saved with the model, such as the service's log offsets."""
    return dict(_parse_document(data)[0]["extra"])


def _parse_document(data: bytes) -> tuple[dict[str, Any], int, int]:
    """Verify a snapshot, and return its JSON section, the offset of its arrays and its format version."""
    if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
        raise SnapshotError("this is not a liquid_stream snapshot, or its start is damaged")
    _, version, digest, length = _HEADER.unpack_from(data)
    if digest != _compute_checksum(data[:8], memoryview(data)[40:]):
        raise SnapshotError("the snapshot is damaged or cut short: its checksum does not match")
    if version > FORMAT_VERSION:
        raise SnapshotError(f"the snapshot has format {version} and this release reads up to {FORMAT_VERSION}: upgrade")
    end = _HEADER.size + length
    return json.loads(_decompress_section(data[_HEADER.size : end], version)), end, version


def _decompress_section(section: bytes, version: int) -> bytes:
    return zstd.decompress(section) if version >= 3 else bytes(section)


def _compute_checksum(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data`. After a crash or a full disk, `path` holds either its old content or all of `data`."""
    path = Path(path)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            _sync_descriptor(descriptor)
        Path(temporary_path).replace(path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    if os.name == "posix":
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            _sync_descriptor(directory)
        finally:
            os.close(directory)


def _sync_descriptor(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # a network file system may not support it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
