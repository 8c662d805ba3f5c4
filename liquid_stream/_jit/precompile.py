"""Compile the manifest's kernels in one worker process for each core, with a progress bar.

numba compiles under a process-wide lock, so threads cannot share the work. The workers coordinate through the cache:
each takes the next signature that has no file and whose lock is free.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import joblib
from tqdm import tqdm

from .cache import PRECOMPILED_DIRECTORY, get_cache_directory
from .manifest import read_manifest
from .targets import get_target_environment

_POLL_SECONDS = 0.25
_workers_started = threading.Event()


def compile_missing_kernels() -> None:
    """Fill the cache, at most once in a process. The caller compiles whatever the workers failed to."""
    if _workers_started.is_set():
        return
    _workers_started.set()
    missing_files = [
        kernel.cache.get_cache_file(argument_types)
        for kernel, argument_types in read_manifest()
        if not kernel.cache.has_overload(argument_types)
    ]
    if missing_files:
        with contextlib.suppress(OSError):  # an embedded interpreter may have no executable
            _run_workers(missing_files, {"NUMBA_CACHE_DIR": str(get_cache_directory())}, "Compiling kernels (once)")


def precompile_package(levels: Sequence[str]) -> None:
    """Compile every kernel into the installed package, for each of the CPU `levels`.

    The files are copied from the kernel cache, so a later build compiles only the kernels that have changed.
    """
    PRECOMPILED_DIRECTORY.mkdir(exist_ok=True)
    for level in levels:
        files = [kernel.cache.get_precompiled_file(argument_types, level) for kernel, argument_types in read_manifest()]
        cache_files = [get_cache_directory() / file.name for file in files if not file.exists()]
        environment = get_target_environment(level) | {"NUMBA_CACHE_DIR": str(get_cache_directory())}
        _run_workers(cache_files, environment, f"Compiling kernels for {level}")
        missing_files = [file.name for file in cache_files if not file.exists()]
        if missing_files:
            shutil.rmtree(PRECOMPILED_DIRECTORY, ignore_errors=True)
            raise RuntimeError(f"{len(missing_files)} kernels failed to compile for {level}, first {missing_files[0]}")
        for file in cache_files:
            shutil.copyfile(file, PRECOMPILED_DIRECTORY / file.name)


def _run_workers(output_files: Sequence[Path], environment: dict[str, str], description: str) -> None:
    command = [sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(tqdm(desc=description, total=len(output_files), unit="kernel", mininterval=1))
        workers = []
        for _ in range(min(joblib.cpu_count(), len(output_files))):
            # In a separate session, a worker does not receive the terminal's Ctrl-C. It is killed instead.
            worker = stack.enter_context(subprocess.Popen(command, env=environment, start_new_session=True))
            stack.callback(worker.kill)
            workers.append(worker)
        while any(worker.poll() is None for worker in workers):
            time.sleep(_POLL_SECONDS)
            progress.update(sum(file.exists() for file in output_files) - progress.n)


def run_worker() -> None:
    """Compile each signature that no other worker has taken. No kernel runs, so the target may be another CPU."""
    _workers_started.set()
    for kernel, argument_types in read_manifest():
        # A held lock raises Timeout. A compilation error is reported by the process that calls the kernel.
        with contextlib.suppress(Exception):
            if not kernel.cache.has_overload(argument_types):
                with kernel.cache.get_lock(argument_types).acquire(blocking=False):
                    kernel.compile(argument_types)
