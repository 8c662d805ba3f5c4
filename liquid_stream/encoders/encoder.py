"""A frozen encoder that any number of models and threads can share."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..errors import InputError
from ..numerics.arrays import Array
from ..numerics.interrupts import handle_pending_signals
from ..parsing.values import LIST_TYPES
from . import images
from .backbone import Backbone

MAX_CACHE_BYTES = 64 << 20
"""Recent vectors are cached by a digest of their input, so a row that is predicted and then learned is encoded once."""
MAX_TEXT_LENGTH = 20_000
"""In characters. An encoder uses only a few hundred words, but its tokenizer would process the whole text."""
_CACHE_ENTRY_OVERHEAD_BYTES = 250
_CACHE_KEY_BYTES = 16


class _Request(NamedTuple):
    value: Any
    future: Future[Array]


class Encoder:
    """A `Backbone` with input validation, a cache and batching across threads.

    There is no worker thread. One waiting caller at a time runs a batch of all callers' pending inputs.
    """

    def __init__(self, name: str, backbone: Backbone) -> None:
        self.name = name
        self.backbone = backbone
        self._cache: OrderedDict[bytes, Array] = OrderedDict()
        self._pending: dict[bytes, _Request] = {}
        self._condition = threading.Condition()
        self._is_running = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Encoder:
        return self

    def encode_values(self, values: Sequence[Any]) -> list[Array | InputError | None]:
        """Return for each value its vector, an `InputError` if it is invalid, or None if it is missing.

        A value that is already a vector of the right length is passed through.
        """
        results: list[Any] = [self._normalize_input(value) for value in values]
        indices = [i for i, value in enumerate(results) if self._needs_encoding(value)]
        if self.backbone.input_type == "text":  # texts of similar length need less padding
            indices.sort(key=lambda i: len(results[i]))
        for start in range(0, len(indices), self.backbone.batch_size):
            batch_indices = indices[start : start + self.backbone.batch_size]
            keys = [self._compute_cache_key(results[i]) for i in batch_indices]
            with self._condition:
                futures = [self._submit_input(key, results[i]) for key, i in zip(keys, batch_indices, strict=True)]
            for i, future in zip(batch_indices, futures, strict=True):
                self._run_until_done(future)
                error = future.exception()
                results[i] = error if isinstance(error, InputError) else future.result()
        return results

    def validate_values(self, values: Sequence[Any]) -> list[Array | InputError | None]:
        """Like `encode_values`, but return zero vectors instead of running the network. A user's callable is run."""
        if self.backbone.input_type == "any":
            return self.encode_values(values)
        results: list[Any] = [self._normalize_input(value) for value in values]
        for i, value in enumerate(results):
            if self._needs_encoding(value):
                try:
                    self._decode_input(value)
                    results[i] = np.zeros(self.backbone.embedding_size, np.float32)
                except InputError as error:
                    results[i] = error
        return results

    def export_cache_entries(self, values: Sequence[Any]) -> dict[bytes, bytes]:
        """Return the cached vectors of `values` by cache key, for `import_cache_entries` in another process."""
        inputs = map(self._normalize_input, values)
        keys = [self._compute_cache_key(value) for value in inputs if self._needs_encoding(value)]
        with self._condition:
            return {key: self._cache[key].tobytes() for key in keys if key in self._cache}

    def import_cache_entries(self, entries: Mapping[bytes, bytes]) -> None:
        """Cache exported vectors. A key depends on the network, so another encoder's entries are never hit."""
        vector_bytes = np.dtype(np.float32).itemsize * self.backbone.embedding_size
        with self._condition:
            for key, data in entries.items():
                if len(data) == vector_bytes:
                    self._cache_vector(key, np.frombuffer(data, np.float32))

    def _needs_encoding(self, value: Any) -> bool:
        is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and self.backbone.input_type != "any"
        return not (value is None or is_vector or isinstance(value, InputError))

    def _normalize_input(self, value: Any) -> Any:
        """Return the input to encode, a precomputed vector, an `InputError`, or None if `value` is missing."""
        input_type = self.backbone.input_type
        if input_type == "any" or value is None:
            return value
        if isinstance(value, str) and not value.strip():
            return None
        if isinstance(value, LIST_TYPES) and len(value) and isinstance(value[0], float | int | np.number):
            embedding_size = self.backbone.embedding_size
            try:
                return np.asarray(value, np.float32).reshape(embedding_size)
            except ValueError, TypeError:
                expected = "an image" if input_type == "image" else "a text"
                return InputError(f"is a list, but must be {expected} or a vector of {embedding_size} numbers")
        if input_type == "image":
            try:
                return images.extract_image_data(value)
            except InputError as error:
                return error
        if isinstance(value, float):
            return f"{value:.15g}"
        if not isinstance(value, str):
            return InputError(f"is a {type(value).__name__}, but {self.name} takes a text")
        return value[:MAX_TEXT_LENGTH].encode(errors="replace").decode()  # replaces lone surrogates

    def _compute_cache_key(self, value: Any) -> bytes:
        if isinstance(value, Image.Image):
            value = (value.mode, value.size, value.info, value.getpalette(), _get_pixel_bytes(value))
        try:
            data = value if type(value) is bytes else pickle.dumps(value)
        except pickle.PicklingError, TypeError, AttributeError:
            return np.random.default_rng().bytes(_CACHE_KEY_BYTES)  # a unique key, which is never hit
        network_id = self.backbone.fingerprint + self.backbone.variant
        return sha256(network_id.encode() + data).digest()[:_CACHE_KEY_BYTES]

    def _decode_input(self, value: Any) -> Any:
        return images.decode_image(value) if self.backbone.input_type == "image" else value

    def _submit_input(self, key: bytes, value: Any) -> Future[Array]:
        """Return a future for the vector of `value`. The caller must hold `_condition`."""
        if key not in self._cache:
            return self._pending.setdefault(key, _Request(value, Future())).future
        future: Future[Array] = Future()
        future.set_result(self._cache[key])
        return future

    def _run_until_done(self, future: Future[Array]) -> None:
        """Run batches of pending requests, or wait for the thread that runs one, until `future` is done."""
        while not future.done():
            handle_pending_signals()  # encoding is slow, and precedes any change to the model
            with self._condition:
                self._condition.wait_for(lambda: future.done() or not self._is_running)
                if future.done():
                    return
                batch = dict(islice(self._pending.items(), self.backbone.batch_size))
                self._is_running = True
            try:
                self._run_batch(batch)
            except Exception as error:
                for request in batch.values():
                    if not request.future.done():
                        request.future.set_exception(error)
            finally:
                with self._condition:
                    for key, request in batch.items():
                        if request.future.done():
                            del self._pending[key]
                            if not request.future.exception():
                                self._cache_vector(key, request.future.result())
                    self._is_running = False
                    self._condition.notify_all()

    def _run_batch(self, batch: dict[bytes, _Request]) -> None:
        """Complete the futures of `batch`. An invalid input fails only its own future."""
        inputs = []
        futures = []
        for value, future in batch.values():
            try:
                inputs.append(self.backbone.preprocess(self._decode_input(value)))
                futures.append(future)
            except InputError as error:
                future.set_exception(error)
        if not inputs:
            return
        vectors = self.backbone.compute_vectors(inputs)
        if vectors.ndim != 2 or len(vectors) != len(inputs):
            raise ValueError(
                f"{self.name} must return one vector for each of {len(inputs)} inputs, "
                f"but its output has the shape {vectors.shape}"
            )
        for future, vector in zip(futures, vectors, strict=True):
            future.set_result(vector.copy())

    def _cache_vector(self, key: bytes, vector: Array) -> None:
        self._cache[key] = vector
        while len(self._cache) * (vector.nbytes + _CACHE_ENTRY_OVERHEAD_BYTES) > MAX_CACHE_BYTES:
            self._cache.popitem(last=False)


def _get_pixel_bytes(image: Image.Image) -> bytes:
    try:
        return image.tobytes() if image.width * image.height <= images.MAX_IMAGE_PIXELS else b""
    except OSError:  # the image is corrupt, which `decode_image` reports
        return b""
