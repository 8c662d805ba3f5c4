"""The River interface that every classifier in this package shares: dicts and frames in, labels and frames out."""

import abc
from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from river import base
from river.utils import dataframe

from .errors import InputError
from .numerics.arrays import Array
from .numerics.copying import SynchronizedModel
from .numerics.locking import synchronized
from .parsing import dataframes
from .parsing.rows import Rows
from .schema.batch import Batch
from .schema.column_checks import decode_and_check_columns
from .schema.column_problems import ColumnProblem, find_column_problems
from .schema.label_encoder import get_most_probable_labels, make_label_array
from .schema.schema import Schema


class StreamClassifier(SynchronizedModel, base.Classifier):
    """A classifier that infers its schema from the stream. A subclass learns and predicts a `Batch`."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._schema = schema

    @abc.abstractmethod
    def _learn_batch(self, batch: Batch, y: Array, w: Array) -> None:
        """Learn at least one row. `y` holds class indices, and the schema already has the batch's features.

        Each block is one update of `_lock`, after which pending signals are handled.
        """

    @abc.abstractmethod
    def _compute_probabilities(self, batch: Batch, **kwargs: Any) -> Array:
        """Return float64 probabilities of shape (n_rows, n_classes). Both are at least 1."""

    @property
    def labels(self) -> tuple[Any, ...]:
        """The classes seen so far."""
        return self._schema.label_encoder.classes

    @property
    @synchronized
    def features(self) -> tuple[Hashable, ...]:
        """The features seen so far, in the order of the nets' inputs."""
        return tuple(self._schema.features.indices)

    @property
    @synchronized
    def kinds(self) -> dict[Hashable, str]:
        """Each column's kind: number, category, text, date, clock, vector, object or ignored."""
        return self._schema.get_column_kinds()

    @property
    @synchronized
    def secondary_kinds(self) -> dict[Hashable, str]:
        """For each column that is read both as a number and as a category, the kind that is not in `kinds`."""
        return self._schema.get_secondary_kinds()

    @property
    @synchronized
    def column_problems(self) -> list[ColumnProblem]:
        """The columns that the model cannot use, or can use only in part, each with the likely cause."""
        return find_column_problems(self._schema)

    @property
    @synchronized
    def missing(self) -> dict[Hashable, int]:
        """For each column with missing values, their count in the rows learned since the column appeared."""
        return self._schema.columns.count_missing()

    def learn_one(self, x: dict[Any, Any], y: Any, w: float | None = None) -> None:
        """Learn the row `x` with the label `y` and an optional weight `w`."""
        self.learn_many([x], [y], w)

    @synchronized
    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn the rows `X` with the labels `y` and optional weights `w`. A refused batch changes nothing."""
        batch, class_indices, weights = self._prepare_training_batch(X, y, w)
        if len(class_indices):
            self._learn_batch(batch, class_indices, weights)
        self._lock.end_update()

    @synchronized
    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        """Return each label's probability for the row `x`. The result is empty before any learning."""
        return dict(zip(self.labels, self._predict_row_probabilities(x, kwargs)[0].tolist(), strict=True))

    @synchronized
    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """Return the predicted label of the row `x`, or None before any learning."""
        return self._select_labels(self._predict_row_probabilities(x, kwargs))[0]

    @synchronized
    def predict_proba_many(self, X: Any, **kwargs: Any) -> Any:
        """Return a frame of the same library as `X`, with a column per class. It has none before any learning."""
        return make_probability_frame(X, self.labels, self._predict_probabilities(X, kwargs))

    @synchronized
    def predict_many(self, X: Any, **kwargs: Any) -> Any:
        """Return a series of the same library as `X`, with each row's predicted label, or None before any learning."""
        return make_label_series(X, self.labels, self._select_labels(self._predict_probabilities(X, kwargs)))

    def _decode_rows(self, X: Any) -> Rows:
        return decode_and_check_columns(X, self._schema.columns)

    def _prepare_training_batch(self, X: Any, y: Any, w: Any) -> tuple[Batch, Array, Array]:
        """Validate and encode a batch, and begin an update of `_lock`. Return it with class indices and weights."""
        return self._schema.encode_training_batch(self._decode_rows(X), y, w, begin_update=self._lock.begin_update)

    def _select_labels(self, probabilities: Array) -> list[Any]:
        return get_most_probable_labels(self.labels, probabilities)

    def _predict_row_probabilities(self, x: dict[Any, Any], options: dict[str, Any]) -> Array:
        return self._predict_probabilities([x], options)

    def _predict_probabilities(self, X: Any, options: dict[str, Any]) -> Array:
        batch = self._schema.encode_batch(self._decode_rows(X))
        n_classes = len(self.labels)
        if not (n_classes and len(batch)):
            return np.empty((len(batch), n_classes))
        return self._compute_probabilities(batch, **options)

    @property
    def _multiclass(self) -> bool:
        return True

    def _unit_test_skips(self) -> set[str]:
        return {"check_learn_many_matches_learn_one"}  # one gradient step on many rows differs from a step per row


def make_probability_frame(X: Any, labels: tuple[Any, ...], probabilities: Array) -> Any:
    """Return `probabilities`, of shape (n_rows, n_labels), as a frame of the same library as `X`."""
    input_frame = _get_non_pandas_frame(X)
    if input_frame is not None:
        return dataframe.to_native_frame(dict(zip(labels, probabilities.T, strict=True)), like=input_frame)
    return pd.DataFrame(probabilities, _get_pandas_index(X), pd.Index(labels, tupleize_cols=False), copy=False)


def make_label_series(X: Any, labels: tuple[Any, ...], predictions: list[Any]) -> Any:
    """Return `predictions`, each of which is None or in `labels`, as a series of the same library as `X`."""
    array = np.fromiter(predictions, object if None in predictions else make_label_array(*labels).dtype)
    input_frame = _get_non_pandas_frame(X)
    if input_frame is None:
        return dataframes.make_pandas_series(array, _get_pandas_index(X))
    _require_one_label_type(labels)
    values = array.tolist() if array.dtype == object else array
    return dataframe.to_native_series(values, name="", like=input_frame)


def _require_one_label_type(labels: tuple[Any, ...]) -> None:
    type_names = {type(label.item() if isinstance(label, np.generic) else label).__name__ for label in labels}
    if len(type_names) > 1:
        raise InputError(f"the labels mix {' and '.join(sorted(type_names))}, which only a pandas series can hold")


def _get_non_pandas_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Return `X` as a narwhals frame, or None if the result should be a pandas object."""
    frame = None if isinstance(X, pd.DataFrame) else nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.head(0).collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def _get_pandas_index(X: Any) -> pd.Index | None:
    return X.index if isinstance(X, pd.DataFrame) else None
