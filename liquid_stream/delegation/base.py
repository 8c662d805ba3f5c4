"""The interfaces of a delegation mechanism: its settings, its ensemble and its trainer."""

import abc
import copy
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from river import base

from ..numerics.arrays import Array
from ..schema.block import Block
from ..schema.features import FeatureRegistry
from ..schema.label_encoder import LabelEncoder
from ..state import Stateful
from .score_history import ScoreHistory
from .voters import Voters


class Drift(NamedTuple):
    """After `row` rows the stream changed to a context that is `"new"` or `"recalled"`, which `voter` now learns."""

    row: int
    kind: str
    voter: int


class Votes(NamedTuple):
    """The prediction for a block.

    Attributes
    ----------
    probabilities
        Shape (n_rows, n_classes).
    experts
        Each voter's share of each row's prediction, of shape (n_rows, n_voters).
    novelty
        Shape (n_rows,). NaN where it was not computed.
    """

    probabilities: Array
    experts: Array
    novelty: Array


class Mechanism(base.Base, abc.ABC):
    """The settings of a delegation mechanism. It holds no learned state, so any number of models can share one."""

    title: ClassVar[str]
    """The mechanism's name in reports."""

    @abc.abstractmethod
    def create_ensemble(self, voters: Voters) -> Ensemble:
        """Return an untrained ensemble of `voters`."""

    @abc.abstractmethod
    def create_trainer(self, ensemble: Any, label_encoder: LabelEncoder) -> Trainer:
        """Return the trainer of an ensemble that `create_ensemble` made."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))


class Ensemble(Stateful, abc.ABC):
    """The voters and their delegations: all that a prediction reads. Predicting does not modify it.

    Attributes
    ----------
    student_delegations
        For each voter, the voter to which it delegates learning. Shape (n_voters,).
    expert_delegations
        For each voter, the voter to which it delegates prediction. Shape (n_voters,).
    """

    _saved_attributes: ClassVar[tuple[str, ...]] = (
        "voters",
        "score_history",
        "student_delegations",
        "expert_delegations",
    )

    def __init__(self, voters: Voters, window: int) -> None:
        self.voters = voters
        self.score_history = ScoreHistory(len(voters), window)
        self.student_delegations = np.arange(len(voters))
        self.expert_delegations = np.arange(len(voters))

    @abc.abstractmethod
    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        """Return float64 probabilities of shape (n_rows, n_classes)."""

    @abc.abstractmethod
    def predict_votes(self, block: Block, n_classes: int) -> Votes:
        """Return the probabilities, with each voter's share of them and each row's novelty."""

    def get_learner_weights(self) -> dict[str, float]:
        """Return each type of learner's share of the student's predictions."""
        return {"net": 1.0}

    def create_frozen_copy(self) -> Self:
        """Return a deep copy without the state that only training needs."""
        replacements = {id(self.voters): self.voters.create_frozen_copy()} | self._get_frozen_replacements()
        return copy.deepcopy(self, replacements)

    def _get_frozen_replacements(self) -> dict[int, Any]:
        """Return smaller substitutes for large components, keyed by the component's id as in `deepcopy`'s memo."""
        return {}


class Trainer(Stateful, abc.ABC):
    """Updates an ensemble from labelled blocks. A frozen model has none.

    Attributes
    ----------
    pending_drifts
        The drifts that the model has not yet moved to its log.
    drift_detected
        Whether the last `learn_block` added to `pending_drifts`. Kernels can read this, but not the list.
    """

    max_block_rows: ClassVar[int]
    """A longer batch is learned as several blocks."""
    drift_detected = False

    def __init__(self) -> None:
        self.pending_drifts: list[Drift] = []

    @property
    @abc.abstractmethod
    def row_count(self) -> int:
        """The number of rows learned."""

    @abc.abstractmethod
    def learn_block(
        self, block: Block, y: Array, w: Array, features: FeatureRegistry, n_classes: int, return_votes: bool
    ) -> Votes | None:
        """Train the students on class indices `y` with sample weights `w`, and update the delegations.

        With `return_votes`, return the votes from before the update.
        """

    @abc.abstractmethod
    def observe_block(self, block: Block, y: Array, n_classes: int) -> None:
        """Score the voters and select the experts, without training."""

    @abc.abstractmethod
    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        """Return the ensemble's probabilities for a block that may be learned next. This is not thread-safe."""
