import tracemalloc

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream.datasets import Context, FileStream
from liquid_stream.datasets.files.shuffling import shuffle_chunks


def iter_chunks(chunk_count, chunk_rows, column_count=1):
    for index in range(chunk_count):
        y = pd.Series(np.arange(chunk_rows) + index * chunk_rows)
        yield Context("", pd.DataFrame(np.outer(y, np.ones(column_count))), y)


@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(1, 15), st.sampled_from([1, 3_000, 10**6]))
def test_shuffle_yields_each_row_once_with_its_label(chunk_count, chunk_rows, max_buffer_bytes):
    chunks = shuffle_chunks(iter_chunks(chunk_count, chunk_rows), np.random.default_rng(0), max_buffer_bytes)
    rows = Context.concatenate(list(chunks))
    assert sorted(rows.y) == list(range(chunk_count * chunk_rows))
    assert rows.X[0].tolist() == rows.y.tolist()


def test_rows_that_exceed_the_buffer_are_mixed_uniformly_in_bounded_memory():
    max_buffer_bytes = 2**21
    chunks = iter_chunks(40, 1_000, column_count=100)
    tracemalloc.start()
    try:
        order = np.concatenate(
            [chunk.y for chunk in shuffle_chunks(chunks, np.random.default_rng(0), max_buffer_bytes)]
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 * max_buffer_bytes < 40_000 * 100 * 8
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


def test_shuffled_batches_depend_only_on_the_seed(tmp_path):
    pd.DataFrame({"x": range(100), "label": [0] * 50 + [1] * 50}).to_csv(tmp_path / "rows.csv", index=False)
    stream = FileStream(tmp_path / "rows.csv", "label")
    first, repeated, other = (
        [X["x"].tolist() for X, _ in stream.iter_shuffled_batches(64, seed)] for seed in (0, 0, 1)
    )
    assert list(map(len, first)) == [64, 36]
    assert first == repeated != other
