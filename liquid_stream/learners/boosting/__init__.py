"""Online gradient boosting."""

from .trees import BoostedTrees

__all__ = ["BoostedTrees"]
