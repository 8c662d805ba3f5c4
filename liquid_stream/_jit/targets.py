"""The CPU levels for which kernels are precompiled, and the one that this process uses."""

import platform

from numba.core.registry import cpu_target

_X86_V3_FEATURES = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_LEVELS = {
    "x86-64-v4": (*_X86_V3_FEATURES, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
    "x86-64-v3": _X86_V3_FEATURES,
}
CPU_LEVELS = (_X86_LEVELS if platform.machine().lower() in ("x86_64", "amd64") else {}) | {"generic": ()}
"""LLVM's name of each level, fastest first, with the CPU features that it requires."""

TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
"""What numba compiles for in this process: the host, unless NUMBA_CPU_NAME is set."""

CPU_LEVEL = next(
    level
    for level, features in CPU_LEVELS.items()
    if {f"+{feature}" for feature in features} <= set(CPU_FEATURES.split(","))
)
"""The fastest level whose code runs on numba's target."""


def format_features(level: str) -> str:
    """Return the features of a CPU level in LLVM's syntax."""
    return ",".join(f"+{feature}" for feature in CPU_LEVELS[level])


def get_target_environment(level: str) -> dict[str, str]:
    """Return the environment variables with which a new process compiles for a CPU level."""
    return {"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": format_features(level)}
