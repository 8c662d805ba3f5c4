"""Create, grow and load the classifiers of the keys."""

import copy

from ..classifier import LiquidClassifier
from ..delegation import Mechanism, Territories
from ..learners.registry import LEARNER_CLASSES

LEARNER_START_ROWS = {"linear": 256, "forest": 256, "discriminant": 256, "boosting": 2048, "embedding": 2048}
"""The learners that take megabytes, each with the row count from which a key's model has it."""


class ModelTemplate:
    """A private copy of the user's model, from which each key's classifier starts.

    A key's classifier omits the large learners until it has `LEARNER_START_ROWS`, unless the model is trained, has
    another mechanism or preset, or has encoders, on whose vectors the discriminant is best from the first row.

    Parameters
    ----------
    model
        It is not modified.
    shared
        Whether the keys delegate to a shared model. What `model` has learned then initializes only that one.

    Attributes
    ----------
    prototype, frozen_prototype : LiquidClassifier
        The classifier of a key that has no rows. It must not be trained.
    """

    def __init__(self, model: LiquidClassifier, shared: bool) -> None:
        self.model = copy.deepcopy(model)
        self.shared = shared
        self.prototype = model.clone() if shared and model.rows_learned else self.model
        mechanism = model.mechanism
        self._learner_names: list[str] | None = None
        has_fixed_learners = self.prototype.rows_learned or model.encoders or model.preset == "fast"
        if type(mechanism) is Territories and not has_fixed_learners:
            self._learner_names = list(LEARNER_CLASSES if mechanism.learners is None else mechanism.learners)
            self.prototype = model.clone({"mechanism": Territories(self._select_learners(0))})
        self.frozen_prototype = self.prototype.frozen()

    def create_classifier(self) -> LiquidClassifier:
        return copy.deepcopy(self.prototype)

    def grow_classifier(self, classifier: LiquidClassifier, row_count: int) -> LiquidClassifier:
        """Return `classifier`, or a copy with the additional learners that a model of `row_count` rows has."""
        mechanism = classifier.mechanism
        if type(mechanism) is not Territories or mechanism.learners is None:
            return classifier
        learner_names = {*mechanism.learners, *self._select_learners(row_count)}
        if len(learner_names) == len(mechanism.learners):
            return classifier
        if not classifier.rows_learned:  # a learner that is added by loading would lose its prior weight
            return classifier.clone({"mechanism": Territories(learner_names)})
        return self._load_snapshot(classifier.to_bytes(), Territories(learner_names))

    def load_classifier(self, data: bytes) -> LiquidClassifier:
        """Load a snapshot, with the code that it lacks taken from the model."""
        mechanism = self.model.mechanism
        return self._load_snapshot(data, None if type(mechanism) is Territories else mechanism)

    def _select_learners(self, row_count: int) -> set[str]:
        return {name for name in self._learner_names or () if row_count >= LEARNER_START_ROWS.get(name, 0)}

    def _load_snapshot(self, data: bytes, mechanism: Mechanism | None) -> LiquidClassifier:
        model = self.model
        return LiquidClassifier.from_bytes(data, model.device, model.module, mechanism, model.encoders)
