"""Temporary files for the models that do not fit in memory."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self


class StoredBytes(Hashable, Protocol):
    """An immutable byte string that need not be in memory."""

    def read_bytes(self) -> bytes: ...


class InMemoryBytes(NamedTuple):
    data: bytes

    def read_bytes(self) -> bytes:
        return self.data


class SpillDirectory:
    """A private subdirectory of `parent_directory`, or of the system's temporary directory.

    It is created with its first file, and deleted when it and all its files are unreferenced, or at exit.
    """

    def __init__(self, parent_directory: str | os.PathLike[str] | None) -> None:
        self._parent_directory = parent_directory
        self._path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SpillDirectory, (self._parent_directory,)

    def write_file(self, data: bytes) -> SpillFile:
        if self._path is None:
            if self._parent_directory is not None:
                Path(self._parent_directory).mkdir(parents=True, exist_ok=True)
            self._path = str(Path(tempfile.mkdtemp(prefix="liquid-keys-", dir=self._parent_directory)).resolve())
            _delete_when_unreferenced(self, self._path, shutil.rmtree)
        descriptor, path = tempfile.mkstemp(dir=self._path)
        spill_file = SpillFile(self, path)
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        return spill_file


class SpillFile:
    """An immutable file that is deleted with its last reference, so that copies and frozen views can share it."""

    def __init__(self, directory: SpillDirectory, path: str) -> None:
        self._directory = directory  # it must outlive the file
        self._path = path
        _delete_when_unreferenced(self, path, os.unlink)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemoryBytes, (self.read_bytes(),)

    def read_bytes(self) -> bytes:
        return Path(self._path).read_bytes()


def _delete_when_unreferenced(owner: object, path: str, delete: Callable[[str], None]) -> None:
    weakref.finalize(owner, _delete_path, path, delete, os.getpid())


def _delete_path(path: str, delete: Callable[[str], None], owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # a forked process must not delete its parent's files
        with contextlib.suppress(FileNotFoundError):
            delete(path)
