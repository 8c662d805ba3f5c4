"""Delegation mechanisms, which select the voters that learn and the voters that predict."""

import re

from .base import Drift, Mechanism
from .paper.baselines import FullEnsemble, SingleLearner
from .paper.kbat import KBAT
from .paper.student_expert import StudentExpert
from .territories import Territories

MECHANISMS: dict[str, type[Mechanism]] = {
    mechanism.__name__: mechanism for mechanism in (Territories, StudentExpert, KBAT, FullEnsemble, SingleLearner)
}
"""The registry of mechanisms by class name, used by snapshots, the service's settings and `evaluate`."""


def normalize_mechanism_name(name: str, separator: str = "_") -> str:
    """Convert a name such as "StudentExpert" or "student-expert" to lowercase words joined by `separator`."""
    return re.sub(r"[-_]|(?<=[a-z])(?=[A-Z])", separator, name).lower()


__all__ = [
    "KBAT",
    "MECHANISMS",
    "Drift",
    "FullEnsemble",
    "Mechanism",
    "SingleLearner",
    "StudentExpert",
    "Territories",
    "normalize_mechanism_name",
]
