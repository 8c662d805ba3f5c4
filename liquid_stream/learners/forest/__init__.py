"""An online random forest."""

from .trees import OnlineRandomForest

__all__ = ["OnlineRandomForest"]
