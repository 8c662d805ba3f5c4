"""Train the models of many keys so that a row which fails affects no other row."""

import logging
from collections.abc import Iterator
from functools import partial

from liquid_service.errors import RejectedError
from liquid_service.messages.row_keys import RowKeyReader
from liquid_service.state.batch_training import TrainingExample, bisect_rejections, get_weights
from liquid_service.state.keyed_models import KeyedModels
from liquid_stream import InputError, Verdict
from liquid_stream.keyed import KeyedResult
from liquid_stream.keyed.processor import check_key_limit
from liquid_stream.parsing.names import abbreviate_name

logger = logging.getLogger(__name__)

type KeyOutcome = tuple[list[TrainingExample], Verdict | RejectedError]
"""Examples of one key with the predictions from before they were learned, or one example with its rejection."""


class KeyedBatchTrainer:
    """Learns one step.

    If `is_isolated`, the keys are trained one at a time, and a key's model is restored after an unexpected exception.
    """

    def __init__(self, models: KeyedModels, key_reader: RowKeyReader, is_isolated: bool) -> None:
        self._models = models
        self._key_reader = key_reader
        self._is_isolated = is_isolated

    def train_examples(self, examples: list[TrainingExample]) -> Iterator[KeyOutcome]:
        remaining_examples = examples
        if not self._is_isolated:
            outcomes, remaining_examples = self._train_all_keys(examples)
            yield from outcomes
        examples_by_key: dict[str, list[TrainingExample]] = {}
        for example in remaining_examples:
            try:
                examples_by_key.setdefault(self._key_reader.read_key(example.features), []).append(example)
            except InputError as error:
                yield [example], RejectedError.from_error(error)
        for key, group in examples_by_key.items():
            for part, outcome in bisect_rejections(partial(self._train_key, key, group), 0, len(group)):
                if isinstance(outcome, RejectedError):
                    outcome = RejectedError(f"the key {abbreviate_name(key)}: {outcome}", outcome.code)
                yield group[part], outcome

    def _train_all_keys(self, examples: list[TrainingExample]) -> tuple[list[KeyOutcome], list[TrainingExample]]:
        """Train the keys in parallel. Return their outcomes, and the examples of the keys that were refused."""
        try:
            result = self._learn_examples(examples)
        except InputError:
            return [], examples
        outcomes: list[KeyOutcome] = [
            ([examples[index] for index in row_indices], verdict) for _, row_indices, verdict in result.verdicts
        ]
        return outcomes, [examples[index] for failure in result.failures for index in failure.row_indices]

    def _train_key(self, key: str, group: list[TrainingExample], part: slice) -> Verdict:
        if key not in self._models.statistics:  # avoids decoding each part of a key that cannot be added
            check_key_limit(len(self._models.statistics), self._models.classifier.max_keys)
        examples = group[part]
        result = self._learn_in_isolation(key, examples) if self._is_isolated else self._learn_examples(examples)
        if result.failures:
            raise result.failures[0].error
        return result.verdicts[0].verdict

    def _learn_in_isolation(self, key: str, examples: list[TrainingExample]) -> KeyedResult:
        previous_model = self._models.export_key(key)
        try:
            return self._learn_examples(examples)
        except InputError, OSError:
            raise
        except Exception as error:
            self._models.replace_key(key, previous_model)
            if len(examples) == 1:
                logger.exception("Training on a row failed unexpectedly")
            raise RejectedError.from_unexpected(error) from None

    def _learn_examples(self, examples: list[TrainingExample]) -> KeyedResult:
        rows = [self._key_reader.drop_excluded_columns(example.features) for example in examples]
        return self._models.learn_rows(rows, [example.label for example in examples], get_weights(examples))
