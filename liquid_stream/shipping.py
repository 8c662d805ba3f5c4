"""Compile the kernels into the installed package."""

import argparse

from ._jit.precompile import precompile_package
from ._jit.targets import CPU_LEVELS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("levels", nargs="*", choices=CPU_LEVELS, help="the CPU levels to compile for (default: all)")
    precompile_package(parser.parse_args().levels or list(CPU_LEVELS))
