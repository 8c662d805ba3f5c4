"""Send a built-in stream or a file to Kafka or to a running service."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from liquid_service.commands._input import add_source_options, make_number_parser, open_source, show_progress

if TYPE_CHECKING:
    from liquid_stream.datasets import LabelledData

MAX_MESSAGE_BYTES = 1_000_000
"""Below the default message size limit of a Kafka topic."""
ENCODING_BATCH_ROWS = 4_096
"""Encoding has a fixed cost per column, so many messages are sliced from one encoded batch."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The teach token and Kafka's TLS and SASL settings are read as `serve` reads them: "
        "LIQUID_TEACH_TOKEN and LIQUID_KAFKA_*, a secrets directory or a settings file."
    )
    add_source_options(parser, batch_size=128)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--url", help="a running service, such as http://127.0.0.1:8000")
    target.add_argument("--kafka", metavar="HOST:PORT", help="Kafka brokers (default: LIQUID_KAFKA)")
    parser.add_argument("--topic", help="the Kafka topic (default: LIQUID_TOPIC, or liquid)")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument("--secrets-dir", metavar="DIR", help="a directory with one file per secret")
    parser.add_argument(
        "--rate", type=make_number_parser(0.001, float), help="rows per second (default: as fast as possible)"
    )
    parser.add_argument(
        "--passes",
        type=make_number_parser(1),
        default=1,
        metavar="N",
        help="send each context, or the file, N times in a row",
    )
    parser.add_argument("--loop", action="store_true", help="start again at the end, until interrupted")
    parser.add_argument("--rows", type=make_number_parser(1), metavar="N", help="stop after this many rows")


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import HttpSender, KafkaSender
    from liquid_service.settings import Settings
    from liquid_stream.datasets import Scenario

    overrides = {name: getattr(args, name) for name in ("kafka", "topic") if getattr(args, name)}
    # This command opens no port, so the configured host is irrelevant.
    settings = Settings.from_sources(args.config, args.secrets_dir, host="127.0.0.1", **overrides)
    if args.encoder:
        raise ValueError("the service runs the encoders: pass --encoder to `serve`")
    source = open_source(args)
    if not (args.url or settings.kafka):
        raise ValueError("a destination is required: --url URL, or --kafka HOST:PORT")
    if isinstance(source, Scenario):
        if args.passes > 1:
            source = source.prolonged(args.passes, args.seed)
        pass_count = 1
    else:
        pass_count = args.passes
        for note in source.notes:
            print(note, file=sys.stderr)

    message_rows = min(args.batch_size, settings.max_rows)
    encoding_rows = message_rows * math.ceil(ENCODING_BATCH_ROWS / message_rows)
    passes = itertools.count() if args.loop else range(pass_count)
    batches = (batch for _ in passes for batch in source.batches(encoding_rows))
    available_rows = math.inf if args.loop else pass_count * len(source)
    total_rows = min(args.rows or math.inf, available_rows)
    messages = _encode_messages(batches, message_rows, total_rows, min(MAX_MESSAGE_BYTES, settings.max_body_bytes))

    token = settings.teach_token.get_secret_value() if settings.teach_token else None
    sender = HttpSender(args.url, token) if args.url else KafkaSender(settings)
    sent_row_count = 0
    start_time = time.monotonic()
    with sender, show_progress("Sending", None if total_rows == math.inf else int(total_rows)) as progress:
        for row_count, body in _limit_rate(messages, args.rate or math.inf):
            try:
                sender.send(body)
            except (ValueError, OSError) as error:
                raise ValueError(f"stopped after {sent_row_count:,} rows: {error}") from error
            sent_row_count += row_count
            progress(sent_row_count)
    destination = args.url or f"topic {settings.topic[0]}"
    print(f"Sent {sent_row_count:,} rows to {destination} in {time.monotonic() - start_time:.1f} s.")
    return 0


def _encode_messages(
    batches: Iterable[LabelledData], message_rows: int, total_rows: float, max_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield (row count, body) for the first `total_rows` rows, as Arrow messages, which preserve date types.

    A message has at most `message_rows` rows, and is halved until it fits in `max_bytes` or has one row.
    """
    import pyarrow as pa

    from liquid_service.client import encode_arrow

    def split_batch(record_batch: pa.RecordBatch, schema: bytes, max_rows: int) -> Iterator[tuple[int, bytes]]:
        for start in range(0, len(record_batch), max_rows):
            chunk = record_batch.slice(start, max_rows)
            body = b"".join([schema, chunk.serialize()])
            if len(body) <= max_bytes or len(chunk) == 1:
                yield len(chunk), body
            else:
                yield from split_batch(chunk, schema, math.ceil(len(chunk) / 2))

    remaining_rows = total_rows
    for X, y in batches:
        row_count = int(min(len(y), remaining_rows))
        record_batch = pa.ipc.open_stream(encode_arrow(X[:row_count], y[:row_count])).read_next_batch()
        yield from split_batch(record_batch, record_batch.schema.serialize().to_pybytes(), message_rows)
        remaining_rows -= row_count
        if not remaining_rows:
            return


def _limit_rate(
    messages: Iterable[tuple[int, bytes]],
    rows_per_second: float,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[tuple[int, bytes]]:
    """Yield `messages` at `rows_per_second`. After a stall, the burst is limited to one second of rows."""
    next_send_time = clock()
    for row_count, body in messages:
        delay = next_send_time - clock()
        if delay > 0:
            sleep(delay)
        yield row_count, body
        next_send_time = max(next_send_time, clock() - 1) + row_count / rows_per_second
