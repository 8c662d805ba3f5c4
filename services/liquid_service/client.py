"""Send batches to a running service or to its topic."""

import functools
import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections import deque
from typing import Any, Self

import msgspec
import narwhals as nw
import pyarrow as pa

from liquid_service.errors import UnavailableError
from liquid_service.log.kafka.client_factory import KafkaClientFactory, translate_kafka_errors
from liquid_service.log.kafka.writer import TopicWriter
from liquid_service.settings import MIB, KafkaSettings, is_loopback

_REQUEST_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 0.2
_RETRYABLE_STATUS_CODES = (429, 502, 503, 504)
_MAX_PENDING_BYTES = 16 * MIB
_MESSAGE_OVERHEAD_BYTES = 1000
"""Added to the size of each unacknowledged message, which also bounds the number of small ones."""


def encode_json(X: Any, y: Any = None, *, w: Any = None, observe: bool = False) -> bytes:
    """Encode a batch as a JSON message.

    Parameters
    ----------
    X
        A data frame or a list of dicts.
    y
        The label of each row. Without it, the message is a prediction request.
    w
        The sample weight of each row.
    observe
        Whether the service passes the batch to `observe_many` instead of learning it.
    """
    from liquid_service.messages.json_values import to_json_value  # slow to import

    rows = X if isinstance(X, list) else _to_arrow_table(X).to_pylist(maps_as_pydicts="lossy")
    message: dict[str, Any] = {"X": to_json_value(rows)}
    if y is not None:
        message["y"] = list(y) if isinstance(y, list | tuple) else _to_arrow_array(y).to_pylist()
    if w is not None:
        message["w"] = _to_arrow_array(w).to_pylist()
    if observe:
        message["observe"] = True
    return msgspec.json.encode(message, enc_hook=lambda numpy_scalar: numpy_scalar.item())


def encode_arrow(X: Any, y: Any = None, *, w: Any = None, observe: bool = False) -> bytes:
    """Encode a batch as an Arrow IPC stream, which is much faster to decode than JSON for wide data.

    The parameters are those of `encode_json`.
    """
    table = _to_arrow_table(X)
    metadata = {"observe": json.dumps(observe)}
    for role, name, values in ("label", "y", y), ("weights", "w", w):
        while name in table.column_names:
            name += "_"
        # The label column is named even if it is absent, so that a feature named y is not read as the label.
        if values is not None or role == "label":
            metadata[role] = name
        if values is not None:
            table = table.append_column(name, _to_arrow_array(values))
    table = table.replace_schema_metadata(metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(sink.getvalue())


def _to_arrow_table(X: Any) -> pa.Table:
    if isinstance(X, list):
        names = dict.fromkeys(name for row in X for name in row)
        return pa.table({str(name): pa.array([row.get(name) for row in X], from_pandas=True) for name in names})
    frame = nw.from_native(X, eager_only=True)
    if frame.implementation.is_pandas():
        return pa.Table.from_pandas(X, preserve_index=False, nthreads=1)
    return frame.to_arrow()


def _to_arrow_array(values: Any) -> Any:
    series = nw.from_native(values, series_only=True, pass_through=True)
    return series.to_arrow() if isinstance(series, nw.Series) else pa.array(values)


@functools.cache
def _get_opener(bypass_proxy: bool) -> urllib.request.OpenerDirector:
    """Building an opener loads the system's CA certificates, which takes longer than a request."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({} if bypass_proxy else None))


def call(
    url: str, path: str, body: bytes | None = None, token: str | None = None, idempotency_key: str | None = None
) -> Any:
    """Return the parsed JSON response of `send_request`."""
    return json.loads(send_request(url, path, body, token, idempotency_key))


def send_request(
    url: str, path: str, body: bytes | None = None, token: str | None = None, idempotency_key: str | None = None
) -> bytes:
    """Send a POST request with `body`, or a GET request without one, and return the response's body.

    Raises `UnavailableError` if a retry may succeed, and `ValueError` if the service rejected the request.
    """
    url = url.rstrip("/") if "://" in url else f"http://{url}"
    request = urllib.request.Request(url + path, body)
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
    if idempotency_key:
        request.add_header("Idempotency-Key", idempotency_key)
    opener = _get_opener(bypass_proxy=is_loopback(urllib.parse.urlsplit(url).hostname or ""))
    try:
        with opener.open(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        error_class = UnavailableError if error.code in _RETRYABLE_STATUS_CODES else ValueError
        detail = error.read(2000).decode(errors="replace")
        raise error_class(f"{url} returned HTTP {error.code}: {detail}") from None
    except (OSError, http.client.HTTPException) as error:
        raise UnavailableError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None


class HttpSender:
    """Sends messages to `POST /learn`. A retry carries the same idempotency key, so it is learned once."""

    def __init__(self, url: str, token: str | None = None, retry_timeout_seconds: float = 120) -> None:
        self._url = url
        self._token = token
        self._retry_timeout_seconds = retry_timeout_seconds

    def send(self, body: bytes) -> None:
        idempotency_key = uuid.uuid4().hex
        deadline = time.monotonic() + self._retry_timeout_seconds
        while True:
            try:
                call(self._url, "/learn", body, self._token, idempotency_key)
                return
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_INTERVAL_SECONDS)

    def __enter__(self) -> Self:
        call(self._url, "/healthz")  # a wrong address fails here instead of after the retry timeout
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing is buffered."""


class KafkaSender:
    """Sends messages to the topic in order, on one partition. `__exit__` waits for all acknowledgements."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._writer = TopicWriter(
            KafkaClientFactory(settings), settings.topic[0], delivery_timeout_ms=120_000, linger_ms=5
        )
        self._pending_sends: deque[tuple[Any, int]] = deque()
        self._pending_bytes = 0

    def send(self, body: bytes) -> None:
        future = self._writer.append_message(body)
        size = len(body) + _MESSAGE_OVERHEAD_BYTES
        self._pending_sends.append((future, size))
        self._pending_bytes += size
        self._wait_for_acks(_MAX_PENDING_BYTES)

    def _wait_for_acks(self, max_pending_bytes: int) -> None:
        while self._pending_bytes > max_pending_bytes:
            future, size = self._pending_sends.popleft()
            self._pending_bytes -= size
            with translate_kafka_errors():
                future.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._wait_for_acks(max_pending_bytes=0)
        finally:
            self._writer.close()
