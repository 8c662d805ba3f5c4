"""Only `liquid_stream._jit` depends on the compiler's internals."""

import ast

import pytest

from tests.processes import REPOSITORY_ROOT

JIT_DIRECTORY = REPOSITORY_ROOT / "liquid_stream" / "_jit"
RESTRICTED_MODULES = ("ctypes", "llvmlite", "numba.core", "numba.extending")


def find_restricted_imports(source):
    """Return the names that `source` imports from `RESTRICTED_MODULES`, at any nesting level."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if any(f"{name}.".startswith(f"{module}.") for module in RESTRICTED_MODULES)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import llvmlite.binding as llvm", ["llvmlite.binding"]),
        ("from numba.core import types", ["numba.core.types"]),
        ("from numba import extending, literal_unroll", ["numba.extending"]),
        ("def load_library():\n    import ctypes", ["ctypes"]),
    ],
)
def test_restricted_imports_are_detected(source, expected):
    assert find_restricted_imports(source) == expected


@pytest.mark.parametrize("package", ["liquid_stream", "services/liquid_service"])
def test_only_jit_package_imports_compiler_internals(package):
    paths = [path for path in (REPOSITORY_ROOT / package).rglob("*.py") if not path.is_relative_to(JIT_DIRECTORY)]
    assert paths
    violations = [(path, name) for path in paths for name in find_restricted_imports(path.read_bytes())]
    assert violations == []
