"""The second pass over a file, which yields its rows with the types that the scan determined."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa

from liquid_stream.datasets.files.scanner import FileScanner, get_column_array
from liquid_stream.datasets.files.shuffling import shuffle_chunks
from liquid_stream.datasets.scenario import Context, LabelledData

HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_ROWS = 500
MAX_GAPS = 100_000


class FileStream(FileScanner):
    """The rows of a CSV, Parquet or JSON file, in memory that does not grow with its length.

    The whole file is validated first, so an error anywhere raises `FileError` before any row is used, and each column
    has the same type in every batch. See `FileScanner` for the parameters.
    """

    def batches(self, size: int = 128, *, columns: Collection[str] | None = None) -> Iterator[LabelledData]:
        """Yield all labelled rows in file order, in batches of `size` rows. Only the last batch may be smaller.

        If `columns` is given, only those features are converted and yielded.
        """
        self._reset_row_gaps()
        return _rebatch_chunks(self._iter_tracked_chunks(columns), size)

    def iter_shuffled_batches(self, size: int = 128, seed: int = 0) -> Iterator[LabelledData]:
        """Yield all labelled rows in random order. A file of more than 32 MiB is shuffled through temporary files."""
        self._reset_row_gaps()
        chunks = (Context("", X, y) for _, X, y in self._iter_labelled_chunks())
        shuffled_chunks = shuffle_chunks(chunks, np.random.default_rng(seed))
        return _rebatch_chunks(((chunk.X, chunk.y) for chunk in shuffled_chunks), size)

    def iter_unlabelled_chunks(self) -> Iterator[tuple[pd.DataFrame, pa.Table]]:
        """Yield the features of each chunk, together with its `keep` columns."""
        for _, table in self._iter_nonblank_chunks():
            passthrough_columns = {name: get_column_array(table, name) for name in self._passthrough_columns}
            yield self._build_feature_frame(table), pa.table(passthrough_columns)

    def sample_test_contexts(self, seed: int = 0) -> list[Context]:
        """Return a random test set for each run of the context column.

        A test set has about `HOLDOUT_FRACTION` of the run's rows, and at most about `MAX_HOLDOUT_ROWS`.
        """
        chunks_by_run = {
            run_index: [Context("", X, y) for _, X, y in chunks]
            for run_index, chunks in groupby(self._iter_split_chunks(seed, is_test=True), itemgetter(0))
        }
        values = [value for _, value in self._context_runs]
        contexts = []
        for run_index, value in enumerate(values):
            occurrence = values[: run_index + 1].count(value)
            name = f"{value} ({occurrence})" if values.count(value) > 1 else value
            contexts.append(Context.concatenate(chunks_by_run[run_index], name))
        return contexts

    def iter_train_contexts(self, batch_size: int = 128, seed: int = 0) -> Iterator[Iterator[LabelledData]]:
        """For each run of the context column, yield batches of the rows that `sample_test_contexts(seed)` omits."""
        self._reset_row_gaps()
        for _, chunks in groupby(self._iter_split_chunks(seed, is_test=False), itemgetter(0)):
            yield _rebatch_chunks(((X, y) for _, X, y in chunks), batch_size)

    def get_file_row_index(self, stream_index: int) -> int:
        """Convert an index among the rows that `batches` or `iter_train_contexts` yielded to the file's row index."""
        gap_index = bisect_right(self._row_gaps, (stream_index, math.inf)) - 1
        _, skipped_count = self._row_gaps[gap_index]
        return stream_index + skipped_count

    def _reset_row_gaps(self) -> None:
        self._row_gaps = [(0, 0)]
        """Pairs of a stream index and the total number of file rows that were skipped before it."""
        self._yielded_row_count = 0

    def _record_row_gaps(self, row_indices: np.ndarray) -> None:
        """Record where rows were skipped, given the file indices of the rows that are yielded next.

        Above `MAX_GAPS` entries, every second one in the older half is dropped, which makes old indices approximate.
        """
        stream_indices = np.arange(self._yielded_row_count, self._yielded_row_count + len(row_indices))
        skipped_counts = row_indices - stream_indices
        gap_offsets = np.flatnonzero(np.diff(skipped_counts, prepend=self._row_gaps[-1][1]))
        if len(self._row_gaps) > MAX_GAPS:
            del self._row_gaps[1 : MAX_GAPS // 2 : 2]
        self._row_gaps += zip(stream_indices[gap_offsets].tolist(), skipped_counts[gap_offsets].tolist(), strict=True)
        self._yielded_row_count += len(row_indices)

    def _build_feature_frame(self, table: pa.Table, columns: Collection[str] | None = None) -> pd.DataFrame:
        arrays = {
            column.name: column.convert_values(get_column_array(table, name))
            for name, column in self._feature_columns.items()
            if columns is None or column.name in columns
        }
        return pa.table(arrays).to_pandas(use_threads=False, maps_as_pydicts="lossy")

    def _iter_labelled_chunks(
        self, columns: Collection[str] | None = None
    ) -> Iterator[tuple[np.ndarray, pd.DataFrame, pd.Series]]:
        """Yield the file indices, the features and the labels of each chunk's labelled rows."""
        if not self.label:
            raise ValueError("name the label column to read labelled rows")
        for row_indices, table in self._iter_nonblank_chunks():
            y = self._label_column.convert_values(get_column_array(table, self.label).cast(pa.string()))
            if y.null_count:
                is_labelled = y.is_valid()
                row_indices = row_indices[np.asarray(is_labelled)]
                table = table.filter(is_labelled)
                y = y.drop_null()
            yield row_indices, self._build_feature_frame(table, columns), y.to_pandas().rename(self.label)

    def _iter_tracked_chunks(self, columns: Collection[str] | None) -> Iterator[LabelledData]:
        """Yield the labelled chunks, and record their gaps for `get_file_row_index`."""
        for row_indices, X, y in self._iter_labelled_chunks(columns):
            self._record_row_gaps(row_indices)
            yield X, y

    def _iter_split_chunks(self, seed: int, is_test: bool) -> Iterator[tuple[int, pd.DataFrame, pd.Series]]:
        """Yield (run index, X, y) for the test or the training rows. Every run is yielded, even if it is empty."""
        run_starts = np.array([start for start, _ in self._context_runs])
        run_lengths = np.diff([*run_starts, self._end_row_index])
        test_fractions = np.minimum(HOLDOUT_FRACTION, MAX_HOLDOUT_ROWS / run_lengths)
        rng = np.random.default_rng(seed)
        last_run_index = 0
        for row_indices, X, y in self._iter_labelled_chunks():
            run_indices = np.searchsorted(run_starts, row_indices, "right") - 1
            test_mask = rng.random(len(row_indices)) < test_fractions[run_indices]
            split_mask = test_mask if is_test else ~test_mask
            first_run_index = last_run_index
            last_run_index = int(run_indices.max(initial=last_run_index))
            for run_index in range(first_run_index, last_run_index + 1):
                mask = split_mask & (run_indices == run_index)
                if not is_test:
                    self._record_row_gaps(row_indices[mask])
                yield run_index, X[mask], y[mask]
        for run_index in range(last_run_index + 1, len(run_starts)):
            yield run_index, X[:0], y[:0]


def _rebatch_chunks(chunks: Iterable[LabelledData], batch_size: int) -> Iterator[LabelledData]:
    pending_chunks: list[Context] = []
    for X, y in chunks:
        pending_chunks.append(Context("", X, y))
        row_count = sum(map(len, pending_chunks))
        if row_count >= batch_size:
            pending_rows = Context.concatenate(pending_chunks)
            full_batches_end = row_count - row_count % max(batch_size, 1)
            yield from pending_rows.take_rows(slice(full_batches_end)).batches(batch_size)
            pending_chunks = [pending_rows.take_rows(slice(full_batches_end, None))]
    if pending_chunks:
        yield from Context.concatenate(pending_chunks).batches(batch_size)
