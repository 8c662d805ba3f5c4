"""A CSV file's first row is a header only if it does not resemble the other rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream.datasets import FileError, FileStream

IRIS_ROWS = "5.1,,setosa\n4.9,2,setosa\n7.0,3.2,virginica\n6.4,3.2,virginica\n"
MUSHROOM_ROWS = "p,x,s\ne,x,y\ne,b,s\np,b,y\n"


@pytest.fixture
def open_csv(tmp_path):
    def open_text(text, label=None, **options):
        (tmp_path / "data.csv").write_text(text)
        return FileStream(tmp_path / "data.csv", label, **options)

    return open_text


@pytest.mark.parametrize("prefix", ["", "\ufeff", "Iris flowers\n\n", "Iris flowers,,\n"])
def test_columns_without_a_header_are_named_by_index(open_csv, prefix):
    stream = open_csv(prefix + IRIS_ROWS, "2")
    X, y = next(stream.batches())
    assert X.fillna(0).to_dict("list") == {"0": [5.1, 4.9, 7, 6.4], "1": [0, 2, 3.2, 3.2]}
    assert y.tolist() == ["setosa", "setosa", "virginica", "virginica"]
    assert stream.notes[-1].endswith("so the columns are named 0 to 2.")
    [(X_unlabelled, _)] = open_csv(prefix + IRIS_ROWS, model_columns=stream.columns).iter_unlabelled_chunks()
    assert X_unlabelled.equals(X)


def test_file_of_categories_needs_no_header(open_csv):
    assert next(open_csv(MUSHROOM_ROWS, "0").batches())[1].tolist() == ["p", "e", "e", "p"]


@pytest.mark.parametrize(
    ("text", "label"), [(IRIS_ROWS, "label"), (IRIS_ROWS, "setosa"), (IRIS_ROWS, "3.2"), (MUSHROOM_ROWS, "p")]
)
def test_value_is_not_mistaken_for_a_column_name(open_csv, text, label):
    with pytest.raises(FileError, match=f"no column '{label}'; its columns are '0', '1', '2'\nThe file has no header"):
        open_csv(text, label)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("0,1,2\n" + IRIS_ROWS, "2"),
        ("400.5,401.5,species\n" + IRIS_ROWS, "species"),
        ("2019,2020,2021\n" + "7,1,0\n5,3,1\n" * 2, "2021"),
        ("class,cap,surface\n" + MUSHROOM_ROWS, "class"),
        ("text,spam\nhello,ham\nwin,spam\nbye,ham\nprize,spam\n", "spam"),
    ],
)
def test_header_that_resembles_values_is_recognized(open_csv, text, label):
    stream = open_csv(text, label)
    assert [*stream.columns, label] == sorted(text.split("\n")[0].split(","), key=lambda name: name == label)
    assert (len(stream), stream.notes) == (4, [])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32 - 1), width=st.integers(6, 25), has_header=st.booleans())
def test_integer_table_keeps_all_rows_with_or_without_a_header(tmp_path_factory, seed, width, has_header):
    frame = pd.DataFrame(np.random.default_rng(seed).integers(0, 25, (30, width)))
    path = tmp_path_factory.getbasetemp() / "integers.csv"
    frame.to_csv(path, header=has_header, index=False)
    X, y = next(FileStream(path, str(width - 1)).batches())
    np.testing.assert_array_equal(np.column_stack([X, y]), frame)
