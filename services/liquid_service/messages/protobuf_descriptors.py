"""Build Protobuf descriptors from the schemas in a registry."""

import base64
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

_BUILTIN_PACKAGES = (
    "google.protobuf",
    "google.type",
    "confluent_kafka.schema_registry.confluent",
    "confluent_kafka.schema_registry.confluent.type",
    "confluent_kafka.schema_registry.confluent.types",
)
"""The packages of the files that a registry lets any schema import without a reference."""
_ROOT_FILENAME = "the-record.proto"
_META_FILENAME = "confluent/meta.proto"
_META_OPTION = re.compile(r"\(\s*\.?confluent\.\w+_meta\s*\)")
_MAP_ENTRY_OPTION = re.compile(r"\boption\s+map_entry\s*=\s*true\s*;")
_MAP_ENTRY_PLACEHOLDER = "option no_standard_descriptor_accessor = true;"


def build_file_descriptor(schema_text: str, imports: dict[str, str]) -> FileDescriptor:
    """Return the schema's descriptor, in a new pool. `imports` maps file names to schemas, in dependency order."""
    files = _load_builtin_files()
    for name, source in (imports | {_ROOT_FILENAME: schema_text}).items():
        if name not in files:
            files[name] = _parse_schema(source, files.values())
            files[name].name = name
    pool = DescriptorPool()
    for file in files.values():
        pool.Add(file)
    return pool.FindFileByName(_ROOT_FILENAME)


def _load_builtin_files() -> dict[str, FileDescriptorProto]:
    """Return the files by name, in dependency order."""
    files: dict[str, FileDescriptorProto] = {}

    def add_file(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add_file(dependency)
        files[file.name] = FileDescriptorProto.FromString(file.serialized_pb)

    for package in _BUILTIN_PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            if module.name.endswith("_pb2"):
                add_file(importlib.import_module(module.name).DESCRIPTOR)
    return files


def _parse_schema(source: str, dependencies: Iterable[FileDescriptorProto]) -> FileDescriptorProto:
    """Parse a base64 descriptor, or else .proto text, which Apicurio 2 returns regardless of `format=serialized`."""
    with suppress(ValueError):
        return FileDescriptorProto.FromString(base64.b64decode(source, validate=True))
    # Confluent's Java serializers register text that protoc rejects: it declares map entries, and omits an import.
    source = _MAP_ENTRY_OPTION.sub(_MAP_ENTRY_PLACEHOLDER, source)
    if _META_OPTION.search(source) and _META_FILENAME not in source:
        source += f'\nimport "{_META_FILENAME}";'
    file = _run_protoc(source, dependencies)
    _restore_map_entries(file.message_type)
    return file


def _restore_map_entries(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        if message.options.no_standard_descriptor_accessor and message.name.endswith("Entry"):
            message.options.map_entry = True
        _restore_map_entries(message.nested_type)


def _run_protoc(source: str, dependencies: Iterable[FileDescriptorProto]) -> FileDescriptorProto:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "dependencies").write_bytes(FileDescriptorSet(file=dependencies).SerializeToString())
        (directory / _ROOT_FILENAME).write_text(source, encoding="utf-8")
        script = "import sys; from grpc_tools import protoc; sys.exit(protoc.main(sys.argv))"
        flags = ["--descriptor_set_in=dependencies", "--proto_path=.", "--descriptor_set_out=output"]
        command = [sys.executable, "-c", script, *flags, _ROOT_FILENAME]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if result.returncode:
            raise ValueError(result.stderr)
        return FileDescriptorSet.FromString((directory / "output").read_bytes()).file[0]
