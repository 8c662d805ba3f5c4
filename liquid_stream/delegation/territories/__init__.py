"""The default mechanism: Student-Expert with the experts selected per row."""

from .mechanism import Territories

__all__ = ["Territories"]
