"""Convert values that a schema annotates as decimals, dates or times. Avro, Protobuf and Kafka Connect share these."""

import datetime as dt
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from liquid_service.messages.unreadable import UnreadableValue

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_MAX_DECIMAL_BYTES = 1024
"""More than the 1,000 digits of PostgreSQL's widest declared type. Conversion takes quadratic time."""


def convert_decimal(unscaled_bytes: bytes, scale: int) -> int | float | UnreadableValue:
    """Convert a big-endian signed integer times 10^-scale. With scale 0 it is an exact int, as it may be an id."""
    if len(unscaled_bytes) > _MAX_DECIMAL_BYTES:
        return UnreadableValue(f"the decimal is longer than {_MAX_DECIMAL_BYTES} bytes")
    unscaled_value = int.from_bytes(unscaled_bytes, signed=True)
    return float(f"{unscaled_value}e{-scale}") if scale else unscaled_value


def _convert_timestamp(units_per_second: int, timestamp: int) -> str | UnreadableValue:
    """Return RFC 3339 text."""
    try:
        return msgspec.to_builtins(_EPOCH + dt.timedelta(microseconds=timestamp * 10**6 // units_per_second))
    except OverflowError:
        return UnreadableValue("the timestamp is outside the years 1 to 9999")


def _convert_date(epoch_day: int) -> str | UnreadableValue:
    """Return RFC 3339 text."""
    try:
        return (_EPOCH.date() + dt.timedelta(days=epoch_day)).isoformat()
    except OverflowError:
        return UnreadableValue("the date is outside the years 1 to 9999")


def _convert_time_of_day(units_per_second: int, time_of_day: int) -> float:
    """Return the seconds since midnight, which is how the model reads a time of day."""
    return time_of_day / units_per_second


TEMPORAL_CONVERTERS: dict[str, Callable[[int], Any]] = {
    "date": _convert_date,
    "time-millis": partial(_convert_time_of_day, 10**3),
    "time-micros": partial(_convert_time_of_day, 10**6),
    "timestamp-millis": partial(_convert_timestamp, 10**3),
    "timestamp-micros": partial(_convert_timestamp, 10**6),
    "timestamp-nanos": partial(_convert_timestamp, 10**9),
    "local-timestamp-millis": partial(_convert_timestamp, 10**3),
    "local-timestamp-micros": partial(_convert_timestamp, 10**6),
    "local-timestamp-nanos": partial(_convert_timestamp, 10**9),
    "org.apache.kafka.connect.data.Date": _convert_date,
    "org.apache.kafka.connect.data.Time": partial(_convert_time_of_day, 10**3),
    "org.apache.kafka.connect.data.Timestamp": partial(_convert_timestamp, 10**3),
    "io.debezium.time.Date": _convert_date,
    "io.debezium.time.Time": partial(_convert_time_of_day, 10**3),
    "io.debezium.time.MicroTime": partial(_convert_time_of_day, 10**6),
    "io.debezium.time.NanoTime": partial(_convert_time_of_day, 10**9),
    "io.debezium.time.Timestamp": partial(_convert_timestamp, 10**3),
    "io.debezium.time.MicroTimestamp": partial(_convert_timestamp, 10**6),
    "io.debezium.time.NanoTimestamp": partial(_convert_timestamp, 10**9),
}
"""The converters of integers, by Avro logical type or by Kafka Connect schema name."""

CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_SCALE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
