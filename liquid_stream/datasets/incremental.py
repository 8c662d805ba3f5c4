"""Build the scenarios of continual learning from any labelled data.

Each builder takes features `X` (a pandas, polars or pyarrow frame, a matrix or a list of dicts) and labels `y`.
`test` is the fraction of each class to hold out, or a pair `(X_test, y_test)`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from liquid_stream.datasets.scenario import Context, Scenario

HoldoutSpec = float | tuple[Any, Any]
DomainTransform = Callable[[pd.DataFrame], pd.DataFrame]


def instance_incremental(X: Any, y: Any, contexts: int = 5, *, test: float = 0.2, seed: int = 0) -> Scenario:
    """Divide one task into `contexts` consecutive parts. The row order is preserved, and so is any drift in it."""
    data = _to_context(X, y)
    rng = np.random.default_rng(seed)
    if not 1 <= contexts <= len(data):
        raise ValueError(f"contexts must be between 1 and the number of rows ({len(data)}), not {contexts}")
    row_groups = np.array_split(np.arange(len(data)), contexts)
    parts = [replace(data.take_rows(rows), name=f"part {i + 1}") for i, rows in enumerate(row_groups)]
    return task_free(_build_scenario([_split_train_test(part, test, rng) for part in parts]))


def class_incremental(
    X: Any, y: Any, groups: int | Sequence[Sequence[Hashable]] = 2, *, test: HoldoutSpec = 0.2, seed: int = 0
) -> Scenario:
    """Build a scenario in which each context introduces new classes, and a test row may be of any class.

    `groups` lists the classes of each context, or is the number of classes per context, taken in sorted order.

    >>> scenario = class_incremental([{"size": i} for i in range(40)], list("abcd") * 10)
    >>> scenario.names, [len(context) for context in scenario.train]
    (['a, b', 'c, d'], [16, 16])
    """
    rng = np.random.default_rng(seed)
    train_data, test_data = _split_train_test(_to_context(X, y), test, rng)
    classes = pd.factorize(train_data.y, sort=True)[1].tolist()
    if isinstance(groups, int):
        if groups < 1:
            raise ValueError(f"groups must be at least 1 class per context, not {groups}")
        groups = [classes[start : start + groups] for start in range(0, len(classes), groups)]
    grouped_labels = [label for group in groups for label in group]
    for label in grouped_labels:
        if label not in classes or grouped_labels.count(label) > 1:
            raise ValueError(f"class {label!r} must be in one group only, and one of {classes}")

    def select_classes(data: Context, group: Sequence[Hashable]) -> Context:
        context = data.take_rows(data.y.isin(group).to_numpy())
        return replace(context, name=", ".join(map(str, group))).shuffle_rows(rng)

    return _build_scenario([(select_classes(train_data, group), select_classes(test_data, group)) for group in groups])


def task_incremental(
    X: Any, y: Any, groups: int | Sequence[Sequence[Hashable]] = 2, *, test: HoldoutSpec = 0.2, seed: int = 0
) -> Scenario:
    """Like `class_incremental`, but a learner that accepts a task index is given that of each test row."""
    return replace(class_incremental(X, y, groups, test=test, seed=seed), task_at_test=True)


def domain_incremental(
    X: Any,
    y: Any,
    domains: Sequence[Hashable] | Mapping[str, DomainTransform],
    *,
    test: HoldoutSpec = 0.2,
    seed: int = 0,
) -> Scenario:
    """Build a scenario whose contexts have the same classes and different input distributions.

    `domains` gives the domain of each row, or maps each domain's name to a function that transforms all of `X` to it.
    """
    data = _to_context(X, y)
    rng = np.random.default_rng(seed)
    if isinstance(domains, Mapping):
        train_data, test_data = _split_train_test(data, test, rng)
        splits = []
        for name, transform in domains.items():
            train_context = Context(name, transform(train_data.X), train_data.y).shuffle_rows(rng)
            test_context = Context(name, transform(test_data.X), test_data.y).shuffle_rows(rng)
            splits.append((train_context, test_context))
        return _build_scenario(splits)
    if isinstance(test, tuple):
        raise ValueError("test must be a fraction if domains has one value per row: the domains of X_test are unknown")
    domain_codes, names = pd.factorize(_to_series(domains, len(data), "domains"))
    parts = [replace(data.take_rows(domain_codes == i), name=str(name)) for i, name in enumerate(names)]
    return _build_scenario([_split_train_test(part, test, rng) for part in parts])


def task_free(scenario: Scenario) -> Scenario:
    """Return the same rows as a scenario in which learners are given neither boundaries nor task indices."""
    return replace(scenario, boundaries=False, task_at_test=False)


def blurred(scenario: Scenario, spread: float = 0.2, *, seed: int = 0) -> Scenario:
    """Return a scenario with gradual transitions between neighbouring contexts.

    The arrival time of each training row is shifted by Gaussian noise with a standard deviation of `spread` contexts.
    The contexts keep their lengths and their test rows.
    """
    sizes = [len(context) for context in scenario.train]
    arrival_times = np.concatenate([np.linspace(i, i + 1, size, endpoint=False) for i, size in enumerate(sizes)])
    order = np.argsort(np.random.default_rng(seed).normal(arrival_times, spread), kind="stable")
    row_groups = np.split(order, np.cumsum(sizes)[:-1])
    stream = Context.concatenate(scenario.train)
    train = [replace(stream.take_rows(rows), name=name) for rows, name in zip(row_groups, scenario.names, strict=True)]
    return replace(scenario, train=tuple(train), task_at_test=False)


def _build_scenario(splits: Sequence[tuple[Context, Context]]) -> Scenario:
    return Scenario(tuple(train for train, _ in splits), tuple(test for _, test in splits))


def _to_series(values: Any, row_count: int, description: str) -> pd.Series:
    """Convert `values` to a series of `row_count` non-missing values. `description` names them in errors."""
    wrapped = nw.from_native(values, series_only=True, pass_through=True)
    series = wrapped.to_pandas() if isinstance(wrapped, nw.Series) else pd.Series(values)
    if len(series) != row_count:
        raise ValueError(f"there are {row_count} rows and {len(series)} {description}")
    if series.isna().any():
        raise ValueError(f"row {series.isna().argmax()} has no value among the {description}")
    return series.reset_index(drop=True)


def _to_context(X: Any, y: Any) -> Context:
    wrapped = nw.from_native(X, eager_only=True, pass_through=True)
    frame = wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame) else pd.DataFrame(X)
    if isinstance(X, np.ndarray):
        frame = frame.add_prefix("x")
    return Context("all", frame.reset_index(drop=True), _to_series(y, len(frame), "labels"))


def _split_train_test(data: Context, test: HoldoutSpec, rng: np.random.Generator) -> tuple[Context, Context]:
    """Return the training and the test rows. A fractional `test` gives a random split, stratified by class."""
    if isinstance(test, tuple):
        return data, _to_context(*test)
    if not 0 <= test < 1:
        raise ValueError(f"test must be a fraction of the rows, at least 0 and below 1, not {test}")
    draws_by_class = pd.Series(rng.random(len(data))).groupby(pd.factorize(data.y)[0])
    is_test = (draws_by_class.rank(pct=True) <= test).to_numpy()
    return data.take_rows(~is_test), data.take_rows(is_test)
