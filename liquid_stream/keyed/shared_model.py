"""The model that learns the rows of all keys."""

import contextlib
import copy
from collections.abc import Callable

from ..classifier import LiquidClassifier
from ..decision import DecisionRule
from ..errors import InputError
from ..numerics.arrays import Array
from ..verdict import Verdict
from .batch import Examples, KeyedBatch, KeyGroup
from .blobs import Digests
from .key_model import apply_decision_rule, predict_learn_from_start


class SharedModel:
    """A classifier that predicts and learns the rows of many keys in one call.

    If it refuses the rows of a key, for example at its limit on classes, that key gets a verdict without labels and
    relies on its own model. The other keys are not affected.

    Attributes
    ----------
    digests
        The blobs that hold the current state, or None if it has changed since it was last written.
    """

    def __init__(self, classifier: LiquidClassifier, digests: Digests | None = None) -> None:
        self.classifier = classifier
        self.digests = digests
        self._frozen_copy: SharedModel | None = None

    @classmethod
    def from_model(cls, model: LiquidClassifier) -> SharedModel:
        """Copy `model`, without its threshold and abstention, which apply only to the combined probabilities."""
        classifier = copy.deepcopy(model)
        classifier.threshold = None
        classifier.abstain = None
        return cls(classifier)

    def create_frozen_copy(self) -> SharedModel:
        if self._frozen_copy is None:
            self._frozen_copy = SharedModel(self.classifier.frozen())
        return self._frozen_copy

    def explain_groups(self, batch: KeyedBatch, groups: list[KeyGroup]) -> dict[str, Verdict]:
        return self._process_groups(lambda examples: self.classifier.explain_many(examples.rows), batch, groups)

    def predict_learn_groups(self, batch: KeyedBatch, groups: list[KeyGroup]) -> dict[str, Verdict]:
        return self._process_groups(self._predict_learn, batch, groups)

    def select_predictions(self, verdict: Verdict, rule: DecisionRule) -> Verdict:
        """Apply `rule`, if it is applicable, to this model's verdict for a key that has no classes."""
        with contextlib.suppress(InputError):
            selected = apply_decision_rule(verdict, rule, self.classifier)
            pairs = zip(verdict.predictions, selected.predictions, strict=True)
            return verdict._replace(predictions=[None if old is None else new for old, new in pairs])
        return verdict

    def _predict_learn(self, examples: Examples) -> Verdict:
        self.classifier.check_many(*examples)
        self.digests = None
        self._frozen_copy = None
        was_trained = self.classifier.rows_learned > 0
        verdict = predict_learn_from_start(self.classifier, examples)
        return verdict if was_trained or verdict.probabilities.any() else self._create_empty_verdict(len(examples.rows))

    def _process_groups(
        self, process: Callable[[Examples], Verdict], batch: KeyedBatch, groups: list[KeyGroup]
    ) -> dict[str, Verdict]:
        if len(groups) > 1:
            with contextlib.suppress(InputError):
                row_indices, merged_examples = batch.merge_groups(groups)
                verdict = process(merged_examples)
                return {key: _select_rows(verdict, row_indices.searchsorted(indices)) for key, indices, _ in groups}
        verdicts = {}
        for key, _, examples in groups:
            try:
                verdicts[key] = process(examples)._replace(missing={})
            except InputError:
                verdicts[key] = self._create_empty_verdict(len(examples.rows))
        return verdicts

    def _create_empty_verdict(self, row_count: int) -> Verdict:
        return Verdict.from_votes((), self.classifier.n_voters, row_count, [], {})


def _select_rows(verdict: Verdict, rows: Array) -> Verdict:
    predictions = [verdict.predictions[row] for row in rows.tolist()]
    return Verdict(
        verdict.labels, verdict.probabilities[rows], predictions, verdict.experts[rows], verdict.novelty[rows], {}
    )
