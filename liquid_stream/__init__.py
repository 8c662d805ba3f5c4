"""Online learning that follows a drifting stream without forgetting, and with no replay buffer."""

from . import snapshot
from .aggregates import WindowAggregates
from .classifier import LiquidClassifier
from .delegation import KBAT, Drift, FullEnsemble, SingleLearner, StudentExpert, Territories
from .errors import ColumnMismatchWarning, EncoderError, InconsistentModelError, InputError, LimitError, SnapshotError
from .explanations import ContextRecord, DriftReason, Reason, Shift
from .keyed import KeyedClassifier
from .numerics.parallel import get_cpu_quota
from .parsing.rows import Rows
from .performance_estimator import PerformanceEstimator
from .schema.column_problems import ColumnProblem
from .schema.limits import Limits
from .verdict import Verdict
from .warmup import warm_up

__all__ = [
    "KBAT",
    "ColumnMismatchWarning",
    "ColumnProblem",
    "ContextRecord",
    "Drift",
    "DriftReason",
    "EncoderError",
    "FullEnsemble",
    "InconsistentModelError",
    "InputError",
    "KeyedClassifier",
    "LimitError",
    "Limits",
    "LiquidClassifier",
    "PerformanceEstimator",
    "Reason",
    "Rows",
    "Shift",
    "SingleLearner",
    "SnapshotError",
    "StudentExpert",
    "Territories",
    "Verdict",
    "WindowAggregates",
    "get_cpu_quota",
    "snapshot",
    "warm_up",
]
