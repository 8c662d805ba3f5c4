"""Compiled kernels on disk: one file for each kernel and signature, named by a hash of all that determines its code.

numba's own cache shares an index file between a function's signatures, which concurrent compilers can corrupt, and it
cannot load code that was compiled for another CPU model.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
from compression import zstd
from pathlib import Path
from typing import Any

import llvmlite
import numba
from filelock import FileLock
from numba.core import caching, compiler, config, serialize
from numba.misc.appdirs import AppDirs

from .source_digest import compute_source_digest
from .targets import CPU_FEATURES, CPU_LEVEL, CPU_NAME, TRIPLE, format_features

PRECOMPILED_DIRECTORY = Path(__file__).with_name("precompiled")
"""Kernels that were compiled for each CPU level when the wheel or the image was built."""

type ArgumentTypes = tuple[Any, ...]


@functools.cache
def get_cache_directory() -> Path:
    """Return NUMBA_CACHE_DIR or the user's cache directory. If it is not writable, return a temporary one."""
    directory = Path(config.CACHE_DIR or Path(AppDirs("liquid-stream", appauthor=False).user_cache_dir, "kernels"))
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        directory = Path(tempfile.mkdtemp(prefix="liquid-stream-kernels-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


class KernelCache(caching.NullCache):
    """The files of the kernel at `kernel_path`, given as "module:qualified_name".

    A damaged file or a full disk causes a compilation, not an error.
    """

    def __init__(self, kernel_path: str) -> None:
        self._kernel_path = kernel_path

    def get_precompiled_file(self, argument_types: ArgumentTypes, level: str = CPU_LEVEL) -> Path:
        return PRECOMPILED_DIRECTORY / self._get_file_name(argument_types, level, format_features(level))

    def get_cache_file(self, argument_types: ArgumentTypes) -> Path:
        return get_cache_directory() / self._get_file_name(argument_types, CPU_NAME, CPU_FEATURES)

    def _get_file_name(self, argument_types: ArgumentTypes, cpu_name: str, cpu_features: str) -> str:
        module_name, _, name = self._kernel_path.partition(":")
        # A kernel can use the properties of an argument whose class its own module does not import.
        classes = [type_.instance_class for type_ in argument_types if hasattr(type_, "instance_class")]
        sources = [compute_source_digest(module) for module in (module_name, *(cls.__module__ for cls in classes))]
        toolchain = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, bool(config.BOUNDSCHECK)
        key = str((self._kernel_path, argument_types, sources, toolchain, TRIPLE, cpu_name, cpu_features))
        return f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.kernel"

    def has_overload(self, argument_types: ArgumentTypes) -> bool:
        return self.get_precompiled_file(argument_types).exists() or self.get_cache_file(argument_types).exists()

    def get_lock(self, argument_types: ArgumentTypes) -> FileLock:
        """Return the reentrant lock that a process holds while it compiles this signature."""
        return FileLock(self.get_cache_file(argument_types).with_suffix(".lock"), is_singleton=True)

    def load_overload(self, sig: ArgumentTypes, target_context: Any) -> Any:
        target_context.refresh()
        for get_file in self.get_precompiled_file, self.get_cache_file:
            try:
                payload = pickle.loads(zstd.decompress(get_file(sig).read_bytes()))
            except OSError, zstd.ZstdError, EOFError:
                continue
            return compiler.CompileResult._rebuild(target_context, *payload)
        return None

    def save_overload(self, sig: ArgumentTypes, cres: Any) -> None:
        if cres.library.has_dynamic_globals:
            raise TypeError(f"{self._kernel_path} embeds an address of this process, so it cannot be cached")
        file = self.get_cache_file(sig)
        partial_file = file.with_suffix(f".{os.getpid()}.tmp")
        options: dict[int, int] = {zstd.CompressionParameter.checksum_flag: True}
        with contextlib.suppress(OSError):
            partial_file.write_bytes(zstd.compress(serialize.dumps(cres._reduce()), options=options))
            partial_file.replace(file)
