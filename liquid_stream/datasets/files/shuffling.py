"""Shuffle more rows than fit in memory, with the algorithm of Rao (1961) and Sandelius (1962)."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO

import numpy as np

from liquid_stream.datasets.scenario import Context

MAX_BUFFER_BYTES = 2**25
BUCKET_COUNT = 32


def shuffle_chunks(
    chunks: Iterable[Context], rng: np.random.Generator, max_buffer_bytes: int = MAX_BUFFER_BYTES
) -> Iterator[Context]:
    """Yield the rows of `chunks` in a uniformly random order.

    If they exceed `max_buffer_bytes`, each row is written to a random temporary file, and each file is then shuffled.
    """
    buffers = _merge_chunks(chunks, max_buffer_bytes)
    first_buffers = list(islice(buffers, 2))
    if len(first_buffers) < 2:
        yield from (buffer.shuffle_rows(rng) for buffer in first_buffers)
        return
    with ExitStack() as stack:
        bucket_files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(BUCKET_COUNT)]
        _scatter_rows(chain(first_buffers, buffers), bucket_files, rng)
        first_buffers.clear()
        for bucket_file in bucket_files:
            yield from shuffle_chunks(_read_chunks(bucket_file), rng, max_buffer_bytes)
            bucket_file.close()


def _merge_chunks(chunks: Iterable[Context], max_bytes: int) -> Iterator[Context]:
    """Concatenate consecutive chunks until they reach `max_bytes`."""
    pending_chunks = []
    byte_count = 0
    for chunk in chunks:
        pending_chunks.append(chunk)
        byte_count += len(pickle.dumps(chunk))  # `memory_usage` omits the contents of nested values
        if byte_count >= max_bytes:
            yield Context.concatenate(pending_chunks)
            pending_chunks = []
            byte_count = 0
    if pending_chunks:
        yield Context.concatenate(pending_chunks)


def _scatter_rows(chunks: Iterable[Context], bucket_files: Sequence[IO[bytes]], rng: np.random.Generator) -> None:
    for chunk in chunks:
        bucket_indices = rng.integers(len(bucket_files), size=len(chunk))
        for bucket_index in np.unique(bucket_indices):
            pickle.dump(chunk.take_rows(bucket_indices == bucket_index), bucket_files[bucket_index])


def _read_chunks(bucket_file: IO[bytes]) -> Iterator[Context]:
    end_offset = bucket_file.tell()
    bucket_file.seek(0)
    while bucket_file.tell() < end_offset:
        yield pickle.load(bucket_file)
