"""Explanations of predictions and drifts, in terms of the input columns."""

from .context_tracker import ContextRecord, ContextTracker, DriftReason
from .feature_profile import FeatureProfile
from .occlusion import Reason, compute_occlusion_reasons
from .shift_detection import Shift

__all__ = [
    "ContextRecord",
    "ContextTracker",
    "DriftReason",
    "FeatureProfile",
    "Reason",
    "Shift",
    "compute_occlusion_reasons",
]
