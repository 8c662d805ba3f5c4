"""The complete state of one key."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from .. import snapshot
from ..classifier import LiquidClassifier
from ..decision import DecisionRule
from ..errors import InputError, SnapshotError
from ..numerics.arrays import Array, pad_array
from ..parsing.names import encode_name
from ..parsing.rows import Rows
from ..schema.label_encoder import get_most_probable_labels
from ..verdict import Verdict
from .batch import Examples
from .delegation import SOURCE_NAMES, Delegation, find_class_indices
from .memory import estimate_memory_bytes
from .statistics import KeyStatistics, RecentScores
from .template import ModelTemplate

WARM_START_ROWS = 32
"""With delegation, an untrained classifier learns this many rows first, so that it can predict the rest of a batch."""
MEASUREMENT_GROWTH_RATIO = 1.25
"""The memory is estimated again when the number of rows, features or classes has grown by this factor."""


class KeyModel:
    """One key's classifier and recent scores, and its delegation if there is a shared model."""

    def __init__(self, classifier: LiquidClassifier, scores: RecentScores, delegation: Delegation | None) -> None:
        self.classifier = classifier
        self.scores = scores
        self.delegation = delegation
        self._measured_counts = (-1, -1, -1)
        self._memory_bytes = 0

    @classmethod
    def from_template(cls, template: ModelTemplate) -> Self:
        return cls(template.create_classifier(), RecentScores(), Delegation() if template.shared else None)

    @classmethod
    def from_bytes(cls, data: bytes, template: ModelTemplate) -> Self:
        """Load the result of `to_bytes`, or any snapshot of a `LiquidClassifier`."""
        classifier = template.load_classifier(data)
        state = snapshot.read_extra(data).get("key_model", {})
        delegation = None
        if template.shared and "delegation" in state:
            delegation = Delegation.from_json(state["delegation"])
        elif template.shared:
            delegation = Delegation.from_trained_model(len(classifier.labels))
        return cls(classifier, RecentScores(**state.get("scores", {})), delegation)

    def to_bytes(self) -> bytes:
        state: dict[str, Any] = {"scores": dataclasses.asdict(self.scores)}
        if self.delegation is not None:
            state["delegation"] = self.delegation.to_json()
        return self.classifier.to_bytes({"key_model": state})

    def create_frozen_copy(self) -> KeyModel:
        return KeyModel(self.classifier.frozen(), copy.copy(self.scores), copy.deepcopy(self.delegation))

    def explain_rows(self, rows: Rows, shared_verdict: Verdict | None) -> Verdict:
        verdict = self.classifier.explain_many(rows)
        if self.delegation is None or shared_verdict is None:
            return verdict
        probabilities = self.delegation.predict_probabilities(verdict.labels, verdict.probabilities, shared_verdict)
        return self._apply_decision_rule(verdict._replace(probabilities=probabilities))

    def align_labels(self, examples: Examples) -> Examples:
        """Return `examples` with the labels that the shared model should learn. New classes are unchanged."""
        if self.delegation is None:
            return examples
        classes = self.classifier.labels
        aligned_classes = [classes[index] for index in self.delegation.align_classes(classes).tolist()]
        pairs = zip(examples.labels, _find_learned_classes(classes, examples).tolist(), strict=True)
        return examples._replace(labels=[label if index < 0 else aligned_classes[index] for label, index in pairs])

    def predict_learn(self, examples: Examples, shared_verdict: Verdict | None, template: ModelTemplate) -> Verdict:
        """Learn `examples`, and return the predictions from before that.

        With a delegation, `check_examples` must have accepted them. Without one, this raises the same errors, and the
        model is then unchanged.
        """
        _check_names(self.classifier, examples)
        previous_row_count = self.classifier.rows_learned
        grown_classifier = template.grow_classifier(self.classifier, previous_row_count + examples.learned_row_count)
        if grown_classifier is not self.classifier:
            self.classifier.check_many(*examples)  # refused rows must not add learners
            self.classifier = grown_classifier
        if self.delegation is None or shared_verdict is None:
            verdict = self.classifier.predict_learn_many(*examples)
        else:
            verdict = self._predict_learn_delegated(examples, shared_verdict, self.delegation)
        if previous_row_count:
            self._score_verdict(verdict, _find_learned_classes(verdict.labels, examples))
        return verdict

    def _predict_learn_delegated(self, examples: Examples, shared_verdict: Verdict, delegation: Delegation) -> Verdict:
        verdict = predict_learn_from_start(self.classifier, examples)
        if not verdict.labels:
            return verdict
        y = _find_learned_classes(verdict.labels, examples)
        probabilities = delegation.predict_learn(verdict.labels, verdict.probabilities, shared_verdict, y)
        predictions = get_most_probable_labels(verdict.labels, probabilities)
        verdict = verdict._replace(probabilities=probabilities, predictions=predictions)
        with contextlib.suppress(InputError):  # the rows are learned, so an inapplicable threshold must not raise
            return self._apply_decision_rule(verdict)
        return verdict

    def _apply_decision_rule(self, verdict: Verdict) -> Verdict:
        return apply_decision_rule(verdict, self.classifier.decision_rule, self.classifier)

    def _score_verdict(self, verdict: Verdict, y: Array) -> None:
        (rows,) = (y >= 0).nonzero()
        is_correct = find_class_indices(verdict.labels, verdict.predictions) == y
        self.scores.add_rows(is_correct[rows], verdict.probabilities[rows, y[rows]])

    def compute_statistics(self) -> KeyStatistics:
        classifier = self.classifier
        weights = [0.0, 0.0, 1.0] if self.delegation is None else self.delegation.weights.tolist()
        return KeyStatistics(
            rows_learned=classifier.rows_learned,
            class_count=len(classifier.labels),
            drift_count=sum(classifier.drift_counts.values()),
            last_drift_row=classifier.drifts[-1].row if classifier.drifts else None,
            accuracy=self.scores.accuracy,
            log_loss=self.scores.log_loss,
            delegation_weights=dict(zip(SOURCE_NAMES, weights, strict=True)),
        )

    def estimate_memory_bytes(self) -> int:
        classifier = self.classifier
        counts = classifier.rows_learned, len(classifier.features), len(classifier.labels)
        if any(new > MEASUREMENT_GROWTH_RATIO * old for new, old in zip(counts, self._measured_counts, strict=True)):
            self._measured_counts = counts
            self._memory_bytes = estimate_memory_bytes(classifier)
        return self._memory_bytes


def check_examples(classifier: LiquidClassifier, examples: Examples) -> None:
    """Raise InputError if `classifier` would refuse `examples`, or if it could not be saved after learning them."""
    classifier.check_many(*examples)
    _check_names(classifier, examples)


def _check_names(classifier: LiquidClassifier, examples: Examples) -> None:
    """Raise InputError if a snapshot cannot hold a column name or a label of `examples`."""
    try:
        for name in itertools.chain(examples.rows.columns, _iter_learned_labels(examples)):
            encode_name(name)
    except SnapshotError as error:
        classifier.check_many(*examples)  # its error for an invalid label is more specific
        raise InputError(str(error)) from None


def predict_learn_from_start(classifier: LiquidClassifier, examples: Examples) -> Verdict:
    """Like `predict_learn_many`, but with all classes that are known afterwards, even if `classifier` is untrained.

    The rows that an untrained classifier cannot predict have probability 0 for every class.
    """
    row_count = len(examples.rows)
    start = 0
    if not classifier.rows_learned and row_count > WARM_START_ROWS:
        start = WARM_START_ROWS
        classifier.learn_many(*examples.slice_rows(0, start))
        examples = examples.slice_rows(start, row_count)
    verdict = classifier.predict_learn_many(*examples)
    labels = classifier.labels
    verdict = verdict._replace(labels=labels, probabilities=pad_array(verdict.probabilities, len(labels), axis=1))
    if not start:
        return verdict
    return verdict._replace(
        probabilities=np.pad(verdict.probabilities, ((start, 0), (0, 0))),
        predictions=[None] * start + verdict.predictions,
        experts=np.pad(verdict.experts, ((start, 0), (0, 0))),
        novelty=np.full(row_count, np.nan),
    )


def apply_decision_rule(verdict: Verdict, rule: DecisionRule, classifier: LiquidClassifier) -> Verdict:
    """Return `verdict`, which has the labels of `classifier`, with the predictions that `rule` selects."""
    positive_index = None if rule.threshold is None else classifier.positive_index
    return verdict._replace(predictions=rule.select_labels(verdict.labels, verdict.probabilities, positive_index))


def _iter_learned_labels(examples: Examples) -> Iterable[Any]:
    if examples.weights is None:
        return examples.labels
    return itertools.compress(examples.labels, examples.learned_mask.tolist())


def _find_learned_classes(classes: tuple[Any, ...], examples: Examples) -> Array:
    """Return each row's index in `classes`, or -1 if its label is unknown or its weight is 0."""
    class_indices = find_class_indices(classes, list(_iter_learned_labels(examples)))
    if examples.weights is None:
        return class_indices
    y = np.full(len(examples.rows), -1)
    y[examples.learned_mask] = class_indices
    return y
