"""The settings of the default mechanism."""

from collections.abc import Iterable

from ...learners.registry import LEARNER_CLASSES
from ...schema.label_encoder import LabelEncoder
from ..base import Mechanism
from ..voters import Voters
from .predictor import TerritoryPredictor
from .trainer import TerritoryTrainer


class Territories(Mechanism):
    """Student-Expert with the experts selected per row. It needs no labels at test time, and no tuning.

    The student trains until its error rate rises. Then a voter that already fits the new rows is recalled, or an unused
    one takes over. Each voter has a density model of its training rows, its territory, and predicts the rows that fall
    in it. When new labels contradict an inactive voter, it delegates to the student until its concept recurs.

    Parameters
    ----------
    learners
        The learners in addition to each voter's net and mixture. The default is all of `detrended`, `linear`,
        `forest`, `means`, `discriminant`, `boosting`, `embedding`, `factorization`, `bayes` and `persistence`. A
        learner that earns no weight delegates automatically, but excluding it saves time and memory.
    """

    title = "Territories"

    def __init__(self, learners: Iterable[str] | None = None) -> None:
        self.learners = None if learners is None else _validate_learner_names(learners)

    def create_ensemble(self, voters: Voters) -> TerritoryPredictor:
        return TerritoryPredictor(voters, LEARNER_CLASSES if self.learners is None else self.learners)

    def create_trainer(self, ensemble: TerritoryPredictor, label_encoder: LabelEncoder) -> TerritoryTrainer:
        return TerritoryTrainer(ensemble)


def _validate_learner_names(learners: Iterable[str]) -> list[str]:
    """Return the names in the order of the registry."""
    names = {learners} if isinstance(learners, str) else set(learners)
    if unknown_names := names - LEARNER_CLASSES.keys():
        raise ValueError(f"there is no learner {min(unknown_names)!r}; choose from {', '.join(LEARNER_CLASSES)}")
    return [name for name in LEARNER_CLASSES if name in names]
