"""Serialize and load snapshots of a model."""

from .format import pack_snapshot, read_extra, unpack_snapshot, write_atomically

__all__ = ["pack_snapshot", "read_extra", "unpack_snapshot", "write_atomically"]
