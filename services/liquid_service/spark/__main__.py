"""Train a model per key from Kafka, and write the predictions and the dead letters to Kafka."""

import argparse
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession, functions

from liquid_service.log import DeadLetter
from liquid_service.spark.query import learn_by_key
from liquid_service.spark.settings import SUPPORTED_SETTINGS, SparkSettings


def parse_arguments(argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, SparkSettings]:
    """Return the options of the query, and the settings. Exit with status 2 if they are invalid."""
    parser = argparse.ArgumentParser(prog="liquid_service.spark", description=__doc__, allow_abbrev=False)
    parser.add_argument("--checkpoint-dir", required=True, metavar="URI", help="Spark's checkpoint location.")
    parser.add_argument(
        "--trigger-seconds", type=_parse_positive_integer, default=10, help="The interval between micro-batches."
    )
    parser.add_argument(
        "--max-records", type=_parse_positive_integer, default=1_000_000, help="The maximum size of a micro-batch."
    )
    parser.add_argument("--available-now", action="store_true", help="Exit after the records that exist at the start.")
    for name in SUPPORTED_SETTINGS:
        help_text = SparkSettings.model_fields[name].description
        flag = f"--{name.replace('_', '-')}"
        is_required = name in ("kafka", "topic")
        parser.add_argument(flag, default=argparse.SUPPRESS, required=is_required, metavar="VALUE", help=help_text)
    options = parser.parse_args(argv)
    flags = {name: value for name, value in vars(options).items() if name in SUPPORTED_SETTINGS}
    try:
        return options, SparkSettings.from_sources(**flags)
    except ValueError as error:
        parser.error(str(error))


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _convert_to_kafka_rows(outputs: DataFrame, settings: SparkSettings) -> DataFrame:
    """Return the records that the service would write to its predictions topic and its dead letter topic."""
    dead_letter = functions.col("dead_letter")
    is_dead_letter = dead_letter.isNotNull()
    headers = [
        functions.struct(
            functions.lit(name).alias("key"), dead_letter[name].cast("string").cast("binary").alias("value")
        )
        for name in DeadLetter._fields
        if name != "value"
    ]
    dead_letter_topic = f"{settings.model_name}-dead-letters"
    predictions_topic = settings.predictions_topic or f"{settings.model_name}-predictions"
    return outputs.select(
        functions.when(is_dead_letter, dead_letter_topic).otherwise(predictions_topic).alias("topic"),
        functions.col("id").alias("key"),
        functions.coalesce(dead_letter["value"], functions.col("prediction").cast("binary")).alias("value"),
        functions.when(is_dead_letter, functions.array(*headers)).alias("headers"),
    )


def main() -> None:
    options, settings = parse_arguments()
    spark = SparkSession.builder.appName(f"liquid-stream {settings.model_name}").getOrCreate()
    source_options = {
        "kafka.bootstrap.servers": settings.kafka,
        "kafka.isolation.level": "read_committed",
        "subscribe": ",".join((*settings.topic, *settings.label_topic)),
        "startingOffsets": "earliest",
        "maxOffsetsPerTrigger": options.max_records,
    }
    records = spark.readStream.format("kafka").options(**source_options).load()
    kafka_rows = _convert_to_kafka_rows(learn_by_key(records, settings), settings)
    sink_options = {"kafka.bootstrap.servers": settings.kafka, "checkpointLocation": options.checkpoint_dir}
    writer = kafka_rows.writeStream.format("kafka").options(**sink_options)
    if options.available_now:
        writer = writer.trigger(availableNow=True)
    else:
        writer = writer.trigger(processingTime=f"{options.trigger_seconds} seconds")
    writer.start().awaitTermination()


if __name__ == "__main__":
    main()
