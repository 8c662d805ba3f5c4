"""Train on a batch so that a row which fails does not affect the others."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from liquid_service.errors import FatalError, RejectedError
from liquid_service.join.segment import StoredRow
from liquid_service.messages import Label
from liquid_stream import InputError, LiquidClassifier, Rows, Verdict

logger = logging.getLogger(__name__)


class TrainingExample(msgspec.Struct, gc=False):
    """A row with its label.

    Attributes
    ----------
    source
        The row's id and record, and the prediction to score, if one was served.
    sequence
        The row's sequence number in the label join, if it was there.
    is_scored, is_rejected
        Whether the outcome was reported. Provisional models may train on it many times before its step is complete.
    """

    features: dict[str, Any]
    label: Label
    source: StoredRow
    weight: float | None = None
    observe: bool = False
    sequence: int | None = None
    is_scored: bool = False
    is_rejected: bool = False


class TrainingStep(NamedTuple):
    """`model` has just trained on some rows, for which it predicted `verdict` beforehand."""

    model: LiquidClassifier
    verdict: Verdict
    seconds: float


type OutcomeCallback = Callable[[list[TrainingExample], TrainingStep | RejectedError], None]


def bisect_rejections[T](
    attempt: Callable[[slice], T], start: int, stop: int
) -> Iterator[tuple[slice, T | RejectedError]]:
    """Call `attempt` on a range of rows, and bisect each range that it rejects.

    Yield each accepted range with its result, and each rejected row with its error. A rejected attempt must have no
    side effects.
    """
    try:
        outcome: T | RejectedError = attempt(slice(start, stop))
    except (InputError, RejectedError) as error:
        outcome = RejectedError.from_error(error)
    if isinstance(outcome, RejectedError) and stop - start > 1:
        middle = (start + stop) // 2
        yield from bisect_rejections(attempt, start, middle)
        yield from bisect_rejections(attempt, middle, stop)
    else:
        yield slice(start, stop), outcome


class BatchTrainer:
    """Trains `model`.

    If `is_isolated`, each attempt trains a copy, which replaces `model` on success. An unexpected exception then
    rejects the rows, where it would otherwise leave the model half updated.
    """

    def __init__(self, model: LiquidClassifier, is_isolated: bool) -> None:
        self.model = model
        self._is_isolated = is_isolated

    def train_rows(self, rows: Rows, y: list[Label], w: list[float] | None, observe: bool) -> TrainingStep:
        if not self._is_isolated:
            return _train_model(self.model, rows, y, w, observe)
        try:
            step = _train_model(copy.deepcopy(self.model), rows, y, w, observe)
        except InputError:
            raise
        except Exception as error:
            self._check_model_can_train()
            if len(y) == 1:
                logger.exception("Training on a row failed unexpectedly")
            raise RejectedError.from_unexpected(error) from None
        self.model = step.model
        return step

    def _check_model_can_train(self) -> None:
        """Raise `FatalError` if training also fails on an empty row, since then no record is the cause."""
        try:
            y = list(self.model.labels[:1]) or [0]
            _train_model(copy.deepcopy(self.model), Rows.from_input([{}]), y, w=None, observe=False)
        except Exception as error:
            logger.exception("Training fails on any row")
            raise FatalError(f"training fails on any row, with {error!r}. No row has been lost") from error

    def train_examples(
        self, examples: list[TrainingExample], excluded_columns: set[str], on_outcome: OutcomeCallback
    ) -> None:
        """Call `on_outcome` for each group of examples that was learned, and for each example that was rejected."""
        for _, run in groupby(examples, attrgetter("observe")):
            group = list(run)
            attempt = partial(self._train_part, group, excluded_columns)
            for part, outcome in bisect_rejections(attempt, 0, len(group)):
                on_outcome(group[part], outcome)

    def _train_part(self, group: list[TrainingExample], excluded_columns: set[str], part: slice) -> TrainingStep:
        examples = group[part]
        rows = Rows.from_input([example.features for example in examples]).drop_columns(excluded_columns)
        y = [example.label for example in examples]
        return self.train_rows(rows, y, get_weights(examples), examples[0].observe)


def get_weights(examples: list[TrainingExample]) -> list[float] | None:
    """Return the sample weights, or None if no example has one."""
    if all(example.weight is None for example in examples):
        return None
    return [1.0 if example.weight is None else example.weight for example in examples]


def _train_model(
    model: LiquidClassifier, rows: Rows, y: list[Label], w: list[float] | None, observe: bool
) -> TrainingStep:
    start_time = time.perf_counter()
    if observe:
        verdict = model.explain_many(rows)
        model.observe_many(rows, y)
    else:
        verdict = model.predict_learn_many(rows, y, w)
    return TrainingStep(model, verdict, time.perf_counter() - start_time)
