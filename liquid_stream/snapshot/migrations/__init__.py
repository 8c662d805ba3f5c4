"""Upgrade a model's saved state from each released format to the next.

A migration modifies plain data (dicts, lists, scalars and arrays) in place. It imports no model code, so that a change
to a model class cannot change how a released format is read.

From format 3 on, a state with the key `model_class` belongs to one of the classics, and has a layout of its own.
"""

from collections.abc import Callable
from typing import Any

from .format_1 import upgrade_format_1
from .format_2 import upgrade_format_2

MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: upgrade_format_1, 2: upgrade_format_2}
"""Keyed by the format version that each migration reads."""
