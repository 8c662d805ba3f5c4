"""pyproject.toml and constraints.txt are consistent with the imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.processes import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: [*map(Requirement, lines)] for name, lines in PROJECT["optional-dependencies"].items()}
RUNTIME_REQUIREMENTS = [
    *map(Requirement, PROJECT["dependencies"]),
    *EXTRAS["encoders"],
    *EXTRAS["msk"],
    *EXTRAS["spark"],
]
DEV_REQUIREMENTS = RUNTIME_REQUIREMENTS + [
    requirement for requirement in EXTRAS["dev"] if requirement.name != PROJECT["name"]
]
FIRST_PARTY_PACKAGES = {"liquid_stream", "liquid_service", "tests", "benchmarks"}


def iter_imported_packages(directory):
    for path in (REPOSITORY_ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directories", "requirements"),
    [(["liquid_stream", "services"], RUNTIME_REQUIREMENTS), (["tests", "deploy"], DEV_REQUIREMENTS)],
    ids=["run", "dev"],
)
def test_every_import_is_declared(directories, requirements):
    declared = {canonicalize_name(requirement.name) for requirement in requirements}
    provided = {
        module for module, names in packages_distributions().items() if declared & {*map(canonicalize_name, names)}
    }
    modules = {module for directory in directories for module in iter_imported_packages(directory)}
    assert modules - provided - FIRST_PARTY_PACKAGES - sys.stdlib_module_names == set()


def test_every_requirement_has_a_compatible_pin():
    lines = (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    for requirement in DEV_REQUIREMENTS:
        versions = [
            specifier.version
            for pin in pins
            if pin.name == canonicalize_name(requirement.name)
            for specifier in pin.specifier
        ]
        assert versions and all(version in requirement.specifier for version in versions), requirement
