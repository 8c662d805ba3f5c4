"""The layout of the published models, on any file system that pyarrow supports."""

import hashlib
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from liquid_service.errors import FatalError

_KEY_FILE_NAME = "key"
_MODEL_FILE_PATTERN = re.compile(r"([1-9][0-9]*)\.model")
_KEY_DIGEST_PATTERN = re.compile(r"[0-9a-f]{64}")


class PublishedModel(NamedTuple):
    """`data` is the result of `KeyedClassifier.export_key`, and `version` counts the rows that it has learned."""

    key: str
    version: int
    data: bytes


def resolve_uri(location: str) -> str:
    """Return `location` unchanged if it is a URI, and otherwise as an absolute path."""
    return location if re.match(r"[A-Za-z][\w+.-]+:/", location) else str(Path(location).resolve())


def compute_key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class ModelDirectory:
    """Each key has a subdirectory that is named by its digest, with the files `key` and `VERSION.model`.

    A file is renamed to its final name when it is complete, and older versions are deleted after that. Publishing a
    version again is harmless, so a task that Spark retries needs no coordination.

    Attributes
    ----------
    root
        The path within the file system. Unlike the URI, it holds no credentials, so messages may include it.
    """

    def __init__(self, location: str) -> None:
        self._file_system, self.root = fs.FileSystem.from_uri(resolve_uri(location))

    def create_root(self) -> None:
        self._file_system.create_dir(self.root)

    def publish_model(self, model: PublishedModel) -> None:
        """Replace the key's model. Raise `FatalError` if the directory has a later version, which would hide it."""
        directory = f"{self.root}/{compute_key_digest(model.key)}"
        self._file_system.create_dir(directory)
        names = self._list_names(directory)
        if (latest_version := _find_latest_version(names)) > model.version:
            raise FatalError(
                f"{self.root} has version {latest_version} of the key {model.key!r}, and this job is at version "
                f"{model.version}. A job with a new checkpoint directory must publish to an empty directory"
            )
        if _KEY_FILE_NAME not in names:
            self._write_file(directory, _KEY_FILE_NAME, model.key.encode())
        self._write_file(directory, f"{model.version}.model", model.data)
        for name in names:
            if _parse_version(name) < model.version and name != _KEY_FILE_NAME:
                with suppress(FileNotFoundError):
                    self._file_system.delete_file(f"{directory}/{name}")

    def list_versions(self) -> dict[str, int]:
        """Return the latest version for each key's digest. It is 0 if the key has no complete model."""
        versions: dict[str, int] = {}
        for entry in self._file_system.get_file_info(fs.FileSelector(self.root, recursive=True)):
            digest, _, name = entry.path.removeprefix(self.root).lstrip("/").partition("/")
            if _KEY_DIGEST_PATTERN.fullmatch(digest):
                versions[digest] = max(versions.get(digest, 0), _parse_version(name))
        return versions

    def read_model(self, digest: str) -> PublishedModel:
        """Return a key's latest model. Raise `FileNotFoundError` if it has none, or if it is replaced meanwhile."""
        directory = f"{self.root}/{digest}"
        key = self._read_file(f"{directory}/{_KEY_FILE_NAME}").decode(errors="replace")
        if compute_key_digest(key) != digest:
            raise ValueError(f"{directory}/{_KEY_FILE_NAME} does not hold the key of that directory")
        version = _find_latest_version(self._list_names(directory))
        return PublishedModel(key, version, self._read_file(f"{directory}/{version}.model"))

    def _list_names(self, directory: str) -> list[str]:
        return [entry.base_name for entry in self._file_system.get_file_info(fs.FileSelector(directory))]

    def _write_file(self, directory: str, name: str, data: bytes) -> None:
        temporary_path = f"{directory}/{uuid.uuid4().hex}.tmp"
        with self._file_system.open_output_stream(temporary_path) as stream:
            stream.write(data)
        self._file_system.move(temporary_path, f"{directory}/{name}")

    def _read_file(self, path: str) -> bytes:
        with self._file_system.open_input_stream(path) as stream:
            return stream.read()


def _parse_version(file_name: str) -> int:
    """Return 0 for a file that is not a model."""
    match = _MODEL_FILE_PATTERN.fullmatch(file_name)
    return int(match[1]) if match else 0


def _find_latest_version(file_names: list[str]) -> int:
    return max(map(_parse_version, file_names), default=0)
