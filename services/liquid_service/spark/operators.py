"""The two operators that run in the executors' Python workers: one before the shuffle, and one after it."""

import functools
import gc
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self, override

import msgspec
import pyarrow as pa
from pyspark.sql import Row
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.streaming.stateful_processor import StatefulProcessor, StatefulProcessorHandle, TimerValues

from liquid_service.checkpoints.model_factory import create_initial_model
from liquid_service.errors import FatalError
from liquid_service.log import DeadLetter
from liquid_service.messages.schemas import Prediction
from liquid_service.published.directory import ModelDirectory, resolve_uri
from liquid_service.spark.events import KafkaRecord, RecordDecoder, merge_records
from liquid_service.spark.key_state import KeyStateLoader, KeyStateStore
from liquid_service.spark.processing import process_records
from liquid_service.spark.settings import SparkSettings
from liquid_service.state.aggregate_settings import create_aggregates

_NO_KEY = ""
"""The group of the records that cannot be decoded. It is not a valid key."""
_DEAD_LETTER_TYPE = pa.struct(
    {
        "topic": pa.string(),
        "partition": pa.int32(),
        "offset": pa.int64(),
        "code": pa.string(),
        "reason": pa.string(),
        "value": pa.binary(),
    }
)
_SHUFFLE_ARROW_SCHEMA = pa.schema({"key": pa.string(), "records": pa.binary(), "dead_letter": _DEAD_LETTER_TYPE})
SHUFFLE_SCHEMA = from_arrow_schema(_SHUFFLE_ARROW_SCHEMA)
"""A row holds many records of one key, because Spark converts the input of a stateful processor row by row."""
OUTPUT_SCHEMA = from_arrow_schema(
    pa.schema({"key": pa.string(), "id": pa.string(), "prediction": pa.string(), "dead_letter": _DEAD_LETTER_TYPE})
)
_OutputRow = Row(*OUTPUT_SCHEMA.names)


class JobConfiguration(NamedTuple):
    """What the driver sends to the workers. It is hashable, so that a worker can keep its resources between tasks."""

    pickled_settings: bytes
    initial_model_digest: str

    @classmethod
    def from_settings(cls, settings: SparkSettings) -> Self:
        """Validate the settings and create the model directory, so that errors appear before any task runs."""
        _, initial_model_digest = create_initial_model(settings)
        create_aggregates(settings)
        ModelDirectory(settings.publish_to).create_root()
        absolute_paths = {  # an executor has another working directory
            "publish_to": resolve_uri(settings.publish_to),
            "start_from": settings.start_from and settings.start_from.resolve(),
            "schema_registry_ca_file": settings.schema_registry_ca_file and settings.schema_registry_ca_file.resolve(),
        }
        join_limits = {} if settings.has_late_labels else {"max_waiting_rows": 0}  # no row needs to wait
        return cls(pickle.dumps(settings.model_copy(update=absolute_paths | join_limits)), initial_model_digest)

    def load_settings(self) -> SparkSettings:
        return pickle.loads(self.pickled_settings)


@functools.cache
def _freeze_imported_objects() -> None:
    """A worker collects garbage after each task, which would otherwise traverse all imported libraries."""
    gc.freeze()


@functools.lru_cache(maxsize=8)
def _get_decoder(configuration: JobConfiguration) -> RecordDecoder:
    _freeze_imported_objects()
    return RecordDecoder(configuration.load_settings())


@functools.lru_cache(maxsize=1)
def _get_state_loader(configuration: JobConfiguration) -> KeyStateLoader:
    _freeze_imported_objects()
    settings = configuration.load_settings()
    model, digest = create_initial_model(settings)
    if digest != configuration.initial_model_digest:
        raise FatalError(f"start_from ({settings.start_from}) differs from the file that the driver read")
    return KeyStateLoader(settings, model)


@functools.lru_cache(maxsize=8)
def _get_model_directory(configuration: JobConfiguration) -> ModelDirectory:
    return ModelDirectory(configuration.load_settings().publish_to)


def decode_batches(configuration: JobConfiguration, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Convert batches with the columns of `KafkaRecord` to batches of `SHUFFLE_SCHEMA`."""
    decoder = _get_decoder(configuration)
    for batch in batches:
        columns = [batch[name].to_pylist() for name in KafkaRecord._fields]
        records_by_key, dead_letters = decoder.decode_records(map(KafkaRecord, *columns, strict=True))
        rows: list[dict[str, Any]] = [{"key": key, "records": records} for key, records in records_by_key.items()]
        rows += ({"key": _NO_KEY, "dead_letter": dead_letter._asdict()} for dead_letter in dead_letters)
        yield pa.RecordBatch.from_pylist(rows, _SHUFFLE_ARROW_SCHEMA)


class KeyProcessor(StatefulProcessor):
    """Converts the rows of `SHUFFLE_SCHEMA` of one key to rows of `OUTPUT_SCHEMA`, and publishes the key's model."""

    def __init__(self, configuration: JobConfiguration) -> None:
        self._configuration = configuration

    @override
    def init(self, handle: StatefulProcessorHandle) -> None:
        self._store = KeyStateStore(handle)

    @override
    def handleInputRows(self, key: Any, rows: Iterator[Any], timerValues: TimerValues) -> Iterator[Row]:
        (model_key,) = key
        if model_key == _NO_KEY:
            return (_OutputRow(None, None, None, row.dead_letter) for row in rows)
        records = merge_records(row.records for row in rows)
        loader = _get_state_loader(self._configuration)
        state, outputs = process_records(functools.partial(self._store.load_state, model_key, loader), records)
        if model := self._store.save_state(state):
            _get_model_directory(self._configuration).publish_model(model)
        loader.cache_state(state)
        return (_create_output_row(model_key, output) for output in outputs)


def _create_output_row(key: str, output: Prediction | DeadLetter) -> Row:
    if isinstance(output, DeadLetter):
        return _OutputRow(key, None, None, output._asdict())
    return _OutputRow(key, output.id, msgspec.json.encode(output).decode(), None)
