"""Embed the images and texts of several messages in one batch, before the trainer processes them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from liquid_service.messages import EventBatch, ServedBatch, TrainingBatch
from liquid_stream import InputError
from liquid_stream.encoders import ColumnEncoders
from liquid_stream.parsing.values import normalize_value


def embed_messages(messages: list[Any], encoders: ColumnEncoders) -> None:
    """Replace the values of the encoded columns with their embeddings, in place, so that the label join stores those.

    A value that cannot be encoded is left unchanged, and the trainer rejects it later.
    """
    training_batches = [message for message in messages if isinstance(message, TrainingBatch)]
    served_batches = [message for message in messages if isinstance(message, ServedBatch)]
    event_batches = [message for message in messages if isinstance(message, EventBatch)]
    served_rows = [[msgspec.json.decode(row) for row in batch.rows] for batch in served_batches]
    rows = [event.row for batch in event_batches for event in batch.events if event.row]
    rows += [row for batch_rows in served_rows for row in batch_rows]

    for column, encoder in encoders.by_column.items():
        for served_batch in served_batches:
            encoder.import_cache_entries(served_batch.vectors)
        cells = list(_find_column_cells(rows, column))
        values = [normalize_value(row[name]) for row, name in cells]
        # These are encoded in the same call, and `encode_rows` below finds them in the encoder's cache.
        training_values = [value for batch in training_batches for value in batch.rows.get_non_numeric_values(column)]
        vectors = encoder.encode_values(values + training_values)
        for (row, name), vector in zip(cells, vectors, strict=False):
            if isinstance(vector, np.ndarray):
                row[name] = vector.astype(str).astype(float).tolist()  # the shortest decimals that round-trip

    for training_batch in training_batches:
        with suppress(InputError):
            training_batch.rows = encoders.encode_rows(training_batch.rows)
    for served_batch, batch_rows in zip(served_batches, served_rows, strict=True):
        served_batch.rows = [msgspec.json.encode(row) for row in batch_rows]


def _find_column_cells(rows: list[dict[str, Any]], path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the dict and the key of each value of the column with the dotted `path`, including in nested objects."""
    for row in rows:
        for name, value in row.items():
            if name == path:
                yield row, name
            elif type(value) is dict and path.startswith(f"{name}."):
                yield from _find_column_cells([value], path[len(name) + 1 :])
