"""The kernel cache and the manifest from which kernels are compiled ahead of time."""

import os
import shutil
import sys

import pytest

from liquid_stream._jit.manifest import MANIFEST_FILE
from liquid_stream._jit.targets import CPU_LEVEL
from tests.processes import REPOSITORY_ROOT, run_command

CALL_KERNEL = """
from liquid_stream.numerics.arrays import create_index_range
print(create_index_range(1, 9).tolist(), "compiled" if create_index_range.stats.cache_misses else "loaded")
"""
EXPECTED = "[1, 2, 3, 4, 5, 6, 7, 8]"


@pytest.fixture
def package_directory(tmp_path):
    """A copy of the library whose manifest lists only one kernel. Its `__init__` imports nothing, which saves time."""
    directory = shutil.copytree(REPOSITORY_ROOT / "liquid_stream", tmp_path / "liquid_stream")
    (directory / "__init__.py").write_text("")
    lines = [line for line in MANIFEST_FILE.read_text().splitlines() if ':create_index_range"' in line]
    (directory / "_jit" / MANIFEST_FILE.name).write_text("\n".join(lines))
    return directory


def run_python(package_directory, code, cache_directory="cache"):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package_directory.parent / cache_directory)}
    return run_command(sys.executable, "-c", code, env=environment, cwd=package_directory.parent).strip()


def test_manifest_lists_every_signature_that_warm_up_calls():
    code = """
from liquid_stream import warm_up
from liquid_stream._jit.manifest import format_manifest
from liquid_stream._jit.dispatcher import KERNELS
warm_up()
print(format_manifest(KERNELS), end="")
"""
    assert run_command(sys.executable, "-c", code) == MANIFEST_FILE.read_text(), "run scripts/update-kernel-signatures"


def test_worker_compiles_the_kernel_and_a_corrupt_file_is_replaced(package_directory):
    assert run_python(package_directory, CALL_KERNEL) == f"{EXPECTED} loaded"
    (file,) = (package_directory.parent / "cache").glob("create_index_range-*.kernel")
    data = file.read_bytes()
    for corrupt_data in b"", data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]:
        file.write_bytes(corrupt_data)
        assert run_python(package_directory, CALL_KERNEL) == f"{EXPECTED} compiled"
    assert run_python(package_directory, CALL_KERNEL) == f"{EXPECTED} loaded"


def test_kernel_runs_with_unwritable_cache_directory(package_directory):
    (package_directory.parent / "file").touch()
    assert run_python(package_directory, CALL_KERNEL, cache_directory="file/cache") == f"{EXPECTED} loaded"


def test_rebuilt_package_reuses_the_cache_and_needs_no_cache_to_run(package_directory):
    build_code = f"from liquid_stream._jit.precompile import *; precompile_package([{CPU_LEVEL!r}])"
    precompiled_directory = package_directory / "_jit" / "precompiled"
    run_python(package_directory, build_code)
    (cache_file,) = (package_directory.parent / "cache").glob("*.kernel")
    inode = cache_file.stat().st_ino
    shutil.rmtree(precompiled_directory)
    run_python(package_directory, build_code)
    assert cache_file.stat().st_ino == inode
    assert [file.name for file in precompiled_directory.iterdir()] == [cache_file.name]
    assert run_python(package_directory, CALL_KERNEL, cache_directory="empty") == f"{EXPECTED} loaded"
    assert not list(package_directory.parent.glob("empty/*.kernel"))


def test_source_digest_ignores_comments_and_follows_absolute_imports(package_directory):
    code = "from liquid_stream._jit.source_digest import *; print(compute_source_digest('liquid_stream.first'))"
    (package_directory / "first.py").write_text("from liquid_stream.second import RATE")
    digests = []
    for source in "RATE = 1", '"""A docstring."""\n\nRATE = 1  # a comment', "RATE = 2":
        (package_directory / "second.py").write_text(source)
        digests.append(run_python(package_directory, code))
    assert digests[0] == digests[1] != digests[2]
