"""`LiquidEstimator`: the model as a scikit-learn classifier."""

from collections.abc import Mapping
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d, shuffle
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .classifier import LiquidClassifier, Preset
from .numerics.arrays import Array

__all__ = ["LiquidEstimator"]


class LiquidEstimator(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that wraps `LiquidClassifier`. It accepts frames with text and missing values.

    Parameters
    ----------
    n_voters, hidden, learning_rate, rows_per_step, max_parameters, scale, columns, encoders, preset
        As for `LiquidClassifier`.
    shuffle
        Whether `fit` learns the rows in random order. Set it to False for rows in time order, to follow their drift.
        `partial_fit` never shuffles.
    random_state
        An integer or a `RandomState` that makes the result reproducible.

    Attributes
    ----------
    model_ : LiquidClassifier
        The trained model.
    classes_ : ndarray of shape (n_classes,)
        The labels in ascending order, which is that of the columns of `predict_proba`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the columns of `X` have string names.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.model_selection import cross_val_score
    >>> X, y = load_wine(return_X_y=True)
    >>> bool(cross_val_score(LiquidEstimator(random_state=0), X, y).mean() > 0.9)
    True
    """

    def __init__(
        self,
        *,
        n_voters: int = 8,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float | None = None,
        rows_per_step: int | None = None,
        max_parameters: int | None = None,
        scale: bool = True,
        columns: Mapping[Any, str] | None = None,
        encoders: Mapping[Any, Any] | None = None,
        preset: Preset = "default",
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_voters = n_voters
        self.hidden = hidden
        self.learning_rate = learning_rate
        self.rows_per_step = rows_per_step
        self.max_parameters = max_parameters
        self.scale = scale
        self.columns = columns
        self.encoders = encoders
        self.preset = preset
        self.shuffle = shuffle
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new model in one pass over `X`, of shape (n_rows, n_columns), with the labels `y`."""
        if hasattr(self, "model_"):
            del self.model_  # if this call fails, the previous model would not match the new columns
        X, y = self._validate_examples(X, y, reset=True)
        rng = check_random_state(self.random_state)
        if self.shuffle:
            X, y = shuffle(X, y, random_state=rng)
        model = self._create_model(y, rng)
        model.learn_many(X, y)
        self._set_model(model)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Continue to train on the rows `X` in their order, with the labels `y` and optional weights.

        In the first call, `classes` gives labels an output before they occur. It is optional: a new label in any call
        is added to `classes_`.
        """
        is_first_call = not hasattr(self, "model_")
        X, y = self._validate_examples(X, y, reset=is_first_call)
        declared_classes = y[:0] if classes is None else column_or_1d(classes)
        if is_first_call:
            model = self._create_model(np.concatenate([declared_classes, y]), check_random_state(self.random_state))
        elif unknown_classes := set(declared_classes.tolist()) - {*self.model_.labels, *y.tolist()}:
            raise ValueError(f"classes has labels that it did not have in the first call: {sorted(unknown_classes)}")
        else:
            model = self.model_
        model.learn_many(X, y, sample_weight)
        self._set_model(model)
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of `classes_`, with shape (n_rows, n_classes)."""
        check_is_fitted(self, "model_")
        probabilities = self.model_.predict_proba_many(self._validate_features(X, reset=False))
        return np.asarray(probabilities.to_numpy()[:, np.argsort(self.model_.labels)])

    def predict(self, X: Any) -> Array:
        """Return the most probable label of each row, with shape (n_rows,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def _create_model(self, labels: Array, rng: np.random.RandomState) -> LiquidClassifier:
        parameters = self.get_params(deep=False)
        del parameters["shuffle"], parameters["random_state"]
        return LiquidClassifier(**parameters, classes=np.unique(labels).tolist(), seed=int(rng.randint(2**31 - 1)))

    def _set_model(self, model: LiquidClassifier) -> None:
        self.model_ = model
        self.classes_ = np.sort(model.labels)

    def _validate_examples(self, X: Any, y: Any, reset: bool) -> tuple[Any, Array]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X = self._validate_features(X, reset)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, y)
        check_classification_targets(y)
        return X, y

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Return `X` as a pandas frame or a matrix, with the column names of the first training call."""
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=self, input_name="X")
        elif not isinstance(X, pd.DataFrame):
            X = frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if isinstance(X, np.ndarray | pd.DataFrame):
            names = getattr(self, "feature_names_in_", range(self.n_features_in_))
            return pd.DataFrame(X, copy=False).set_axis(names, axis="columns")
        return X

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Store the model as a snapshot, which later releases can load and which skops can save as plain bytes."""
        state = dict(super().__getstate__())
        if "model_" in state:
            state["model_"] = self.model_.to_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self.model_ = LiquidClassifier.from_bytes(state["model_"], encoders=self.encoders)
