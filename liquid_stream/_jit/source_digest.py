"""A digest of the source code that a kernel can depend on. numba's own cache checks only the kernel's module."""

import ast
import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]
_IMPORT_ROOT = Path(__file__).parents[2]


@functools.cache
def compute_source_digest(module_name: str) -> str:
    """Hash a module and every module of this package that it imports, directly or not.

    The hash covers the syntax trees, so comments, docstrings and formatting do not affect it.
    """
    modules: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in modules and _find_source(name):
            modules[name], imported_names = _parse_module(name)
            pending += imported_names
    return hashlib.sha256(b"".join(modules[name] for name in sorted(modules))).hexdigest()


@functools.cache
def _find_source(module_name: str) -> Path | None:
    if module_name.partition(".")[0] != _PACKAGE:
        return None
    path = _IMPORT_ROOT.joinpath(*module_name.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


@functools.cache
def _parse_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's syntax tree, and the absolute names of the modules that it imports."""
    source = _find_source(module_name)
    assert source is not None
    tree = ast.parse(source.read_bytes())
    package = module_name if source.name == "__init__.py" else module_name.rpartition(".")[0]
    imported_names = list(_iter_imports(tree, package))
    _remove_docstrings(tree)
    return hashlib.sha256(ast.dump(tree).encode()).digest(), imported_names


def _iter_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Only imports at module level can supply a kernel's globals."""
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            for alias in statement.names:
                submodule = f"{origin}.{alias.name}"
                yield submodule if _find_source(submodule) else origin


def _remove_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> None:
    node.body = [
        statement
        for statement in node.body
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
    ]
    for statement in node.body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            _remove_docstrings(statement)
