"""The subset of the service's settings that applies on Spark."""

import sys
from typing import Annotated, Any, Self, override

from pydantic import Field, PositiveInt, model_validator

from liquid_service.settings import CLASSIFIER_STRUCTURE_SETTINGS, MIB, Settings

SUPPORTED_SETTINGS = (
    *("kafka", "topic", "name", "predictions_topic", "publish_to"),
    *("key_field", "label_field", "id_field", "key_format", "features_field"),
    *("label_topic", "default_label", "label_after", "max_waiting_rows", "max_waiting_bytes", "max_waiting_seconds"),
    *("entities", "time_field", "windows", "numbers", "max_entities"),
    *("schema_registry_url", "schema_registry_username", "schema_registry_password", "schema_registry_ca_file"),
    *("start_from", *CLASSIFIER_STRUCTURE_SETTINGS, "columns"),
    *("threshold", "abstain", "positive"),
    *("max_body_bytes", "max_rows", "max_features", "max_categories", "max_classes", "max_key_memory_bytes"),
)
RequiredText = Annotated[str, Field(min_length=1)]
_UNUSED_BROKERS = "unused.invalid"
"""`Settings` requires brokers with `label_field`, but `learn_by_key` reads a frame and connects to none."""


class SparkSettings(Settings):
    """The settings of `learn_by_key`. A setting of the service that Spark lacks is refused, and not ignored."""

    kafka: RequiredText = _UNUSED_BROKERS
    """The Kafka brokers, as HOST:PORT[,HOST:PORT]."""
    key_field: RequiredText
    """The path of a field such as a customer, each value of which gets its own model, or @key for the record's key."""
    label_field: RequiredText
    """The dotted path of the label. An event with a label is learned, and one without is predicted."""
    publish_to: RequiredText
    """The directory, or a URI such as s3://bucket/models, to which every executor writes its models."""
    max_key_memory_bytes: PositiveInt = 512 * MIB
    """The approximate memory in which each Python worker caches its keys between micro-batches."""

    @property
    def has_late_labels(self) -> bool:
        """Whether an unlabelled event can get a label later, and so must be stored."""
        return bool(self.id_field or self.label_topic or self.label_after)

    @property
    @override
    def is_publishing_predictions(self) -> bool:
        return True

    @property
    @override
    def key_options(self) -> dict[str, Any]:
        """Each key has its own `KeyedClassifier`, which never moves the model to disk."""
        return super().key_options | {"max_memory_bytes": sys.maxsize, "thread_count": 1}

    @model_validator(mode="after")
    def _validate_supported_settings(self) -> Self:
        if unsupported_names := self.model_fields_set.difference(SUPPORTED_SETTINGS):
            raise ValueError(f"{', '.join(sorted(unsupported_names))} cannot be set on Spark: see docs/spark.md")
        return self
