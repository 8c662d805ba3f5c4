"""Build the streaming query."""

from functools import partial

from pyspark.sql import DataFrame, functions

from liquid_service.spark.events import KafkaRecord
from liquid_service.spark.operators import OUTPUT_SCHEMA, SHUFFLE_SCHEMA, JobConfiguration, KeyProcessor, decode_batches
from liquid_service.spark.settings import SparkSettings

_SESSION_OPTIONS = {
    "spark.sql.streaming.stateStore.providerClass": (
        "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider"
    ),
    "spark.sql.streaming.stateStore.rocksdb.changelogCheckpointing.enabled": "true",
    "spark.sql.streaming.stateStore.rocksdb.trackTotalNumberOfRows": "false",  # it reads each value that is replaced
    # Two attempts of a task write different bytes, and this version never mixes their checkpoints.
    "spark.sql.streaming.stateStore.checkpointFormatVersion": "2",
    # Only `mapInArrow` passes this option to its workers. Without it, both operators share one set of processes.
    "spark.sql.execution.pyspark.udf.simplifiedTraceback.enabled": "false",
}


def learn_by_key(records: DataFrame, settings: SparkSettings) -> DataFrame:
    """Train a model per key on the labelled events of `records`, predict the others, and publish the models.

    This selects the RocksDB state store, with changelog checkpoints, and full Python tracebacks for the session of
    `records`. Start exactly one query on the result, because each query trains and publishes its own models.

    Parameters
    ----------
    records
        A streaming frame with the columns of Spark's Kafka source: topic, partition, offset, timestamp, key and value.
        It includes the records of `settings.label_topic`.
    settings
        The fields of the events, the settings of the models, the late labels and the aggregates, and `publish_to`.

    Returns
    -------
    DataFrame
        The columns key, id, prediction and dead_letter. A row has either an id and a prediction, which is the JSON of
        the service's predictions topic, or a dead letter. The key is null for a record that cannot be decoded.
    """
    if not records.isStreaming:
        raise ValueError("records must be a streaming DataFrame, from spark.readStream")
    if missing_columns := [name for name in KafkaRecord._fields if name not in records.columns]:
        raise ValueError(f"records lacks columns of Spark's Kafka source: {', '.join(missing_columns)}")
    configuration = JobConfiguration.from_settings(settings)
    for name, value in _SESSION_OPTIONS.items():
        records.sparkSession.conf.set(name, value)
    converted_columns = {
        "timestamp": functions.greatest(functions.unix_millis("timestamp"), functions.lit(0)),
        "key": functions.col("key").cast("binary"),
        "value": functions.col("value").cast("binary"),
    }
    return (
        records.select(*KafkaRecord._fields)
        .withColumns(converted_columns)
        .mapInArrow(partial(decode_batches, configuration), SHUFFLE_SCHEMA)
        .groupBy("key")
        .transformWithState(KeyProcessor(configuration), OUTPUT_SCHEMA, outputMode="Append", timeMode="None")
    )
