"""The list of every kernel signature that the library calls, so that all can be compiled before any of them runs.

Each line of signatures.jsonl is a kernel's path and its argument types. Callees come before their callers.
"""

import contextlib
import functools
import json
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import types

from .cache import ArgumentTypes

MANIFEST_FILE = Path(__file__).with_name("signatures.jsonl")


@functools.cache
def read_manifest() -> list[tuple[Any, ArgumentTypes]]:
    """Return each listed kernel with its argument types. A line that names deleted code is skipped."""
    entries = []
    for kernel_path, *encoded_types in map(json.loads, MANIFEST_FILE.read_text().splitlines()):
        with contextlib.suppress(ImportError, AttributeError):
            entries.append((pkgutil.resolve_name(kernel_path), tuple(map(_decode_type, encoded_types))))
    return entries


def format_manifest(kernels: Iterable[Any]) -> str:
    """Return the manifest of the signatures that this process has loaded for `kernels`."""
    entries = [
        (
            _compute_call_depth(kernel.path, argument_types),
            json.dumps([kernel.path, *map(_encode_type, argument_types)]),
        )
        for kernel in kernels
        for argument_types in kernel.signatures
    ]
    return "".join(f"{line}\n" for _, line in sorted(entries))


@functools.cache
def _compute_call_depth(kernel_path: str, argument_types: ArgumentTypes) -> int:
    callee_links = pkgutil.resolve_name(kernel_path).overloads[argument_types].reload_init
    return 1 + max((_compute_call_depth(*link.args) for link in callee_links), default=0)


def _encode_type(numba_type: Any) -> Any:
    """Name classes and record dtypes by their paths, so that a change of their fields keeps the manifest valid."""
    match numba_type:
        case types.Array(dtype=dtype, ndim=ndim, layout=layout, mutable=mutable):
            return ["array" if mutable else "readonly array", _encode_type(dtype), ndim, layout]
        case types.PyArray(dtype=dtype):
            return ["pyarray", _encode_type(dtype)]
        case types.Record():
            return _find_dtype_path(numba_type)
        case types.BaseNamedTuple(instance_class=cls):
            return [f"{cls.__module__}:{cls.__qualname__}", *map(_encode_type, numba_type)]
        case types.Type(instance_class=cls):
            return f"{cls.__module__}:{cls.__qualname__}"
    return str(numba_type)


def _decode_type(encoded: Any) -> Any:
    match encoded:
        case ["array" | "readonly array" as array_tag, dtype, ndim, layout]:
            return types.Array(_decode_type(dtype), ndim, layout, readonly=array_tag != "array")
        case ["pyarray", dtype]:
            return types.PyArray(_decode_type(dtype), 1, "C")
        case [class_path, *members]:
            return types.BaseTuple.from_types(list(map(_decode_type, members)), pkgutil.resolve_name(class_path))
        case str() if ":" in encoded:
            value = pkgutil.resolve_name(encoded)
            return numba.from_dtype(value) if isinstance(value, np.dtype) else value._numba_type_
    return numba.from_dtype(np.dtype(encoded))


def _find_dtype_path(record_type: Any) -> str:
    """Return the path of a module constant of this package that holds the record's dtype."""
    package = __name__.partition(".")[0]
    paths = [
        f"{module_name}:{name}"
        for module_name, module in list(sys.modules.items())
        if module_name.startswith(f"{package}.")
        for name, value in vars(module).items()
        if isinstance(value, np.dtype) and numba.from_dtype(value) == record_type
    ]
    return min(paths)
