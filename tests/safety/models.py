"""Factories for the model types that share the code for locking, copying and column checks."""

from liquid_stream import LiquidClassifier, StudentExpert
from liquid_stream.classics import ICaRL, LwF, ProgressiveNet

MODEL_FACTORIES = {
    "default": lambda: LiquidClassifier(seed=0),
    "fast": lambda: LiquidClassifier(preset="fast", seed=0),
    "student_expert": lambda: LiquidClassifier(StudentExpert(), n_voters=2, seed=0),
    "lwf": lambda: LwF(hidden=(32,), seed=0),
    "icarl": lambda: ICaRL(exemplars=200, hidden=(32,), seed=0),
    "progressive": lambda: ProgressiveNet(hidden=(32,), seed=0),
}
