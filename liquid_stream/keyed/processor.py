"""Route the rows of a batch to the models of their keys."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..errors import InputError, LimitError
from ..verdict import Verdict
from .batch import KeyedBatch, KeyGroup
from .key_model import KeyModel, check_examples
from .results import KeyedResult, KeyFailure, KeyVerdict
from .shared_model import SharedModel
from .table import FrozenKeyTable, KeyTable
from .template import ModelTemplate

WINDOW_KEYS_PER_THREAD = 8
"""A batch is processed in windows of this many keys per thread, between which models can be evicted."""
MIN_PARALLEL_ROWS_PER_KEY = 16
"""With fewer rows, a key's time is spent in Python, and threads would only contend for the GIL."""


class BatchProcessor:
    """Predicts or learns one batch. Only the calling thread uses the table; the others each use one key's model."""

    def __init__(
        self, batch: KeyedBatch, template: ModelTemplate, shared_model: SharedModel | None, thread_count: int
    ) -> None:
        self._batch = batch
        self._template = template
        self._shared_model = shared_model
        self._thread_count = thread_count
        self._shared_verdicts: dict[str, Verdict] = {}

    def explain_batch(self, table: KeyTable | FrozenKeyTable) -> KeyedResult:
        batch = self._batch
        if self._shared_model is not None:
            self._shared_verdicts = self._shared_model.explain_groups(batch, batch.groups)
        outcomes: list[KeyVerdict | KeyFailure] = [*batch.failures]
        for groups in self._iter_windows(batch.groups, table):
            outcomes += self._map_groups(self._explain_group, groups, [table.get_model(key) for key, _, _ in groups])
        return KeyedResult.from_outcomes(batch.row_count, outcomes)

    def learn_batch(self, table: KeyTable, max_keys: int, is_atomic: bool) -> KeyedResult:
        """Learn the keys whose rows are valid. If `is_atomic`, raise instead of learning any if one key is refused."""
        batch = self._batch
        table.evict_models()  # if the disk is full, this raises before any change
        # Otherwise a key's model checks its rows as it learns them, so that it is not loaded from disk twice.
        checks_all_keys = is_atomic or self._shared_model is not None
        checked_groups = [group for group in batch.groups if checks_all_keys or group.key not in table.records]
        aligned_groups, failures = self._check_groups(checked_groups, table, max_keys)
        learn_group = self._learn_group if checks_all_keys else self._try_learn_group
        outcomes: list[KeyVerdict | KeyFailure] = [*batch.failures, *failures]
        if is_atomic:
            KeyedResult.from_outcomes(batch.row_count, outcomes).raise_first_failure()
        if self._shared_model is not None:
            self._shared_verdicts = self._shared_model.predict_learn_groups(batch, aligned_groups)
        refused_keys = {failure.key for failure in failures}
        accepted_groups = [group for group in batch.groups if group.key not in refused_keys]
        for groups in self._iter_windows(accepted_groups, table):
            models = [table.get_model(key) or KeyModel.from_template(self._template) for key, _, _ in groups]
            try:
                outcomes += self._map_groups(learn_group, groups, models)
            finally:  # also after Ctrl-C, which leaves each model valid
                for group, model in zip(groups, models, strict=True):
                    is_learned = group.examples.learned_row_count and model.classifier.rows_learned
                    if is_learned:
                        table.put_model(group.key, model)
        return KeyedResult.from_outcomes(batch.row_count, outcomes)

    def _check_groups(
        self, groups: list[KeyGroup], table: KeyTable, max_keys: int
    ) -> tuple[list[KeyGroup], list[KeyFailure]]:
        """Return the accepted groups, with the labels for the shared model, and the failures of the others.

        New keys are admitted in the order of their rows.
        """
        aligned_groups = []
        failures = []
        key_count = len(table.records)
        for group in groups:
            model = table.get_model(group.key)
            try:
                check_examples(self._template.prototype if model is None else model.classifier, group.examples)
                if model is None and group.examples.learned_mask.any():
                    check_key_limit(key_count, max_keys)
                    key_count += 1
                examples = group.examples if model is None else model.align_labels(group.examples)
                aligned_groups.append(group._replace(examples=examples))
            except InputError as error:
                failures.append(KeyFailure(group.key, group.row_indices, error))
            table.evict_models()
        return aligned_groups, failures

    def _explain_group(self, group: KeyGroup, model: KeyModel | None) -> KeyVerdict | KeyFailure:
        key, row_indices, examples = group
        try:
            if model is not None:
                verdict = model.explain_rows(examples.rows, self._shared_verdicts.get(key))
            else:
                verdict = self._select_shared_verdict(key) or self._template.frozen_prototype.explain_many(
                    examples.rows
                )
        except InputError as error:
            return KeyFailure(key, row_indices, error)
        return KeyVerdict(key, row_indices, verdict)

    def _learn_group(self, group: KeyGroup, model: KeyModel) -> KeyVerdict:
        key, row_indices, examples = group
        first_verdict = None if model.classifier.rows_learned else self._select_shared_verdict(key)
        verdict = model.predict_learn(examples, self._shared_verdicts.get(key), self._template)
        return KeyVerdict(key, row_indices, first_verdict or verdict)

    def _try_learn_group(self, group: KeyGroup, model: KeyModel) -> KeyVerdict | KeyFailure:
        try:
            return self._learn_group(group, model)
        except InputError as error:
            return KeyFailure(group.key, group.row_indices, error)

    def _select_shared_verdict(self, key: str) -> Verdict | None:
        """Return the verdict for a key that has no classes, or None if there is no shared model."""
        if self._shared_model is None:
            return None
        return self._shared_model.select_predictions(self._shared_verdicts[key], self._template.model.decision_rule)

    def _iter_windows(self, groups: list[KeyGroup], table: KeyTable | FrozenKeyTable) -> Iterator[Sequence[KeyGroup]]:
        """Yield groups of similar size, which keep the threads equally busy, and evict models after each window."""
        sorted_groups = sorted(groups, key=lambda group: -len(group.row_indices))
        for window in itertools.batched(sorted_groups, WINDOW_KEYS_PER_THREAD * self._thread_count, strict=False):
            yield window
            with contextlib.suppress(OSError):  # the batch must finish; the next call to `learn_batch` raises
                table.evict_models()

    def _map_groups[Model, Outcome](
        self, function: Callable[[KeyGroup, Model], Outcome], groups: Sequence[KeyGroup], models: list[Model]
    ) -> list[Outcome]:
        large_group_count = sum(len(group.row_indices) >= MIN_PARALLEL_ROWS_PER_KEY for group in groups)
        thread_count = min(self._thread_count, large_group_count)
        if thread_count <= 1:
            return list(map(function, groups, models, strict=True))
        with ThreadPoolExecutor(thread_count, "liquid-keys") as executor:
            return list(executor.map(function, groups, models))


def check_key_limit(key_count: int, max_keys: int) -> None:
    """Raise LimitError unless a model with `key_count` keys can add another."""
    if key_count >= max_keys:
        raise LimitError(
            f"the model would have more than max_keys={max_keys} keys: "
            "check that key_field is not a row id, delete unused keys, or raise max_keys"
        )
