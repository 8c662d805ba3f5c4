"""The scenario builders and the built-in streams."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream import datasets

X = pd.DataFrame({"row": np.arange(600)})
Y = pd.Series(list("abcdef") * 100)


def get_row_ids(contexts):
    return [row for context in contexts for row in context.X["row"]]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(labels=st.lists(st.integers(0, 6), min_size=4, max_size=60), n=st.integers(1, 4), test=st.floats(0, 0.9))
def test_every_scenario_uses_each_row_once_with_its_label(labels, n, test):
    X_subset = X[: len(labels)]
    by_class = datasets.class_incremental(X_subset, labels, n, test=test)
    by_domain = datasets.domain_incremental(X_subset, labels, [i % n for i in range(len(labels))], test=test)
    by_instance = datasets.instance_incremental(X_subset, labels, n, test=test)
    for scenario in by_class, by_domain, datasets.blurred(by_class), by_instance:
        contexts = scenario.train + scenario.test
        pairs = zip(get_row_ids(contexts), [label for context in contexts for label in context.y], strict=True)
        assert sorted(pairs) == list(enumerate(labels))


def test_class_incremental_separates_classes_and_holds_out_a_fifth_of_each():
    scenario = datasets.class_incremental(X, Y, [["f"], ["a", "c"]])
    assert [dict(context.y.value_counts()) for context in scenario.train] == [{"f": 80}, {"a": 80, "c": 80}]
    assert [dict(context.y.value_counts()) for context in scenario.test] == [{"f": 20}, {"a": 20, "c": 20}]


def test_builders_set_boundaries_and_task_at_test():
    tasks = datasets.task_incremental(X, Y)
    scenarios = datasets.class_incremental(X, Y), tasks, datasets.task_free(tasks), datasets.instance_incremental(X, Y)
    flags = [(scenario.boundaries, scenario.task_at_test) for scenario in scenarios]
    assert flags == [(True, False), (True, True), (False, False), (False, False)]


def test_instance_incremental_preserves_row_order():
    order = get_row_ids(datasets.instance_incremental(X, Y, 4).train)
    assert order == sorted(order)


def test_domain_transform_applies_to_disjoint_train_and_test_rows():
    scenario = datasets.domain_incremental(X, Y, {"identity": lambda X: X, "shifted": lambda X: X + 1000})
    assert scenario.names == ["identity", "shifted"]
    assert sorted(get_row_ids(scenario.test[1:])) == [row + 1000 for row in sorted(get_row_ids(scenario.test[:1]))]
    assert not {row % 1000 for row in get_row_ids(scenario.train)} & set(get_row_ids(scenario.test))


def test_blurred_mixes_only_neighbouring_contexts():
    unblurred = datasets.class_incremental(X, Y)
    first_labels = datasets.blurred(unblurred).train[0].y
    assert set(first_labels) == set("abcd")
    assert 0.8 < first_labels.isin(["a", "b"]).mean() < 0.97
    assert get_row_ids(datasets.blurred(unblurred, 0).train) == get_row_ids(unblurred.train)


def test_all_table_types_give_the_same_scenario():
    expected = get_row_ids(datasets.class_incremental(X, Y, seed=3).train)
    for table, labels in (pl.from_pandas(X), pl.Series(Y.tolist())), (X.to_dict("records"), Y.to_numpy()):
        assert get_row_ids(datasets.class_incremental(table, labels, seed=3).train) == expected
    assert get_row_ids(datasets.class_incremental(X, Y, seed=4).train) != expected
    assert list(datasets.class_incremental(X.to_numpy(), Y).train[0].X) == ["x0"]


def test_prolonged_repeats_the_rows_of_each_context():
    scenario = datasets.class_incremental(X, Y)
    assert sorted(get_row_ids(scenario.prolonged(3).train[:1])) == sorted(get_row_ids(scenario.train[:1]) * 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: datasets.class_incremental(X, Y[:5]), "600 rows and 5 labels"),
        (lambda: datasets.class_incremental(X[:2], ["a", None]), "row 1 has no value"),
        (lambda: datasets.class_incremental(X, Y, [["a"], ["a"]]), "class 'a' must be in one group"),
        (lambda: datasets.class_incremental(X, Y, [["z"]]), "class 'z'"),
        (lambda: datasets.class_incremental(X, Y, test=20), "test must be a fraction"),
        (lambda: datasets.instance_incremental(X, Y, 0), "contexts must be between 1 and"),
        (lambda: datasets.load_stream("digits"), "choose from split-digits"),
    ],
)
def test_invalid_argument_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", [name for name in datasets.STREAMS if "mnist" not in name])
def test_builtin_stream_is_determined_by_its_seed(name):
    first, same_seed, other_seed = (datasets.load_stream(name, seed=seed) for seed in (1, 1, 2))
    assert len(first.train) == len(first.test) >= 4
    assert sum(len(y) for _, y in first.batches(100)) == len(first) > 1000
    assert first.mixed_test().X.equals(same_seed.mixed_test().X)
    assert not first.mixed_test().X.equals(other_seed.mixed_test().X)
