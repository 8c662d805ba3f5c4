"""Classic continual learning methods, with the same schema, nets and River interface as `LiquidClassifier`."""

from ..learners.nets.net2net import deepen, widen
from .icarl import ICaRL
from .lwf import LwF
from .progressive import ProgressiveNet

__all__ = ["ICaRL", "LwF", "ProgressiveNet", "deepen", "widen"]
