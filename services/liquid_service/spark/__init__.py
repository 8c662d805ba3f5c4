"""Train a model per key on Spark Structured Streaming. This package needs the extra `spark`."""

from liquid_service.spark.query import learn_by_key
from liquid_service.spark.settings import SparkSettings

__all__ = ["SparkSettings", "learn_by_key"]
