"""Select many small subsets of one decoded batch."""

from collections.abc import Hashable

import numpy as np
from scipy import sparse

from ..numerics.arrays import Array
from ..parsing.rows import Rows
from ..parsing.rows_builder import ColumnValues, RowsBuilder, SparseEntries


class RowSelector:
    """An index over `rows`, with which the cost of a subset does not depend on the number of other rows.

    A subset has only the columns in which it has a value, and its own split into dense and sparse columns. It therefore
    carries no information about the other rows.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._sparse_matrix = None
        if (entries := rows.sparse_entries) is not None:
            shape = len(rows), len(rows.sparse_names)
            self._sparse_matrix = sparse.csr_array((entries.values, (entries.rows, entries.columns)), shape)
        # Each row's index into the values of each non-numeric column, or -1.
        self._value_indices = np.full((len(rows), len(rows.non_numeric_columns)), -1, np.int32)
        for column_index, column in enumerate(rows.non_numeric_columns.values()):
            self._value_indices[column.get_row_indices(), column_index] = np.arange(len(column.rows))

    def select_rows(self, row_indices: Array) -> Rows:
        subset = self._select_numbers(row_indices)
        columns = self._rows.non_numeric_columns.items()
        for (name, (_, values)), value_indices in zip(columns, self._value_indices[row_indices].T, strict=True):
            present_rows = np.flatnonzero(value_indices >= 0)
            if len(present_rows):
                indices = value_indices[present_rows]
                selected = (
                    [values[index] for index in indices.tolist()] if isinstance(values, list) else values[indices]
                )
                subset.non_numeric_columns[name] = ColumnValues(present_rows, selected)
        return subset

    def _select_numbers(self, row_indices: Array) -> Rows:
        values = self._rows.values[row_indices]
        is_present = ~np.isnan(values)
        if self._sparse_matrix is None and is_present.all():
            return Rows(self._rows.names, values)
        builder = RowsBuilder(len(row_indices))
        rows, columns = is_present.nonzero()
        _add_used_columns(builder, self._rows.names, SparseEntries(rows, columns, values[is_present]))
        if self._sparse_matrix is not None:
            matrix = self._sparse_matrix[row_indices].tocoo()
            _add_used_columns(builder, self._rows.sparse_names, SparseEntries(matrix.row, matrix.col, matrix.data))
        return Rows.from_builder(builder)


def _add_used_columns(builder: RowsBuilder, names: tuple[Hashable, ...], entries: SparseEntries) -> None:
    used_columns, column_indices = np.unique(entries.columns, return_inverse=True)
    builder.add_entries([names[column] for column in used_columns.tolist()], entries._replace(columns=column_indices))
