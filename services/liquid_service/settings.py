"""The service's settings. In order of precedence, they come from flags, the environment, secret files and TOML."""

import ipaddress
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    FilePath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SecretsSettingsSource, SettingsConfigDict

MIB = 1 << 20
RECORD_KEY = "@key"
KeyFormat = Literal["auto", "text", "integer"]
TOPIC_NAME_PATTERN = r"^[A-Za-z0-9._-]{1,230}$"
TopicName = Annotated[str, Field(pattern=TOPIC_NAME_PATTERN)]
TopicNames = Annotated[tuple[TopicName, ...], NoDecode]
Probability = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^@\s]+$")]
CommaSeparatedList = Annotated[tuple[str, ...], NoDecode]
_EVENT_ONLY_SETTINGS = (
    "id_field",
    "features_field",
    "label_topic",
    "schema_registry_url",
    "champion",
    "publish_backlog",
)
_KAFKA_ONLY_SETTINGS = (
    *("topic", "name", "predict_topic", "predictions_topic", "label_field", "start_at"),
    *_EVENT_ONLY_SETTINGS,
)
_TRAINING_SETTINGS = ("kafka", "shared_model", "entities", "encoder", "columns", "threshold", "abstain", "positive")
_INPUT_SETTINGS = (
    "key_field",
    "label_field",
    "id_field",
    "key_format",
    "features_field",
    "default_label",
    "label_after",
)
CLASSIFIER_STRUCTURE_SETTINGS = ("preset", "mechanism", "mechanism_options", "n_voters", "hidden", "seed")
_MODEL_STRUCTURE_SETTINGS = (*CLASSIFIER_STRUCTURE_SETTINGS, "entities", "time_field", "windows", "numbers")
"""The settings that cannot change once a model exists. A promoted model has its own values."""


class KafkaSettings(BaseSettings):
    """The Kafka connection settings, shared by the service and its producers."""

    model_config = SettingsConfigDict(
        env_prefix="LIQUID_", env_ignore_empty=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    kafka: str | None = None
    """The Kafka brokers, as HOST:PORT[,HOST:PORT]. If unset, the service uses an embedded log."""
    topic: Annotated[TopicNames, Field(min_length=1)] = ("liquid",)
    """The comma-separated topics to learn from. Without label_field, the first is created if it does not exist."""
    kafka_security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """The protocol for connections to the brokers."""
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "SCRAM-SHA-512"
    """The authentication mechanism, with a SASL protocol."""
    kafka_username: str | None = None
    """The SASL username, or the OAuth client id."""
    kafka_password: SecretStr | None = None
    """The SASL password, or the OAuth client secret."""
    kafka_token_url: Url | None = None
    """For OAUTHBEARER, the token endpoint for the client credentials grant."""
    kafka_token_scope: str | None = None
    """The OAuth scope to request from kafka_token_url."""
    kafka_token_extensions: Annotated[dict[str, str], NoDecode] = Field(default_factory=dict)
    """SASL extensions to send with the token, as JSON: {"logicalCluster": "lkc-1"}."""
    kafka_msk_region: str | None = None
    """For OAUTHBEARER on Amazon MSK, the AWS region. Tokens are signed with the host's AWS credentials."""
    kafka_compression: Literal["zstd", "lz4", "snappy", "gzip", "none"] = "zstd"
    """The compression codec for the messages and predictions that are written."""
    kafka_ca_file: Path | None = None
    """A PEM file of CA certificates to trust instead of the system's."""
    kafka_cert_file: Path | None = None
    """A PEM client certificate, for mutual TLS."""
    kafka_key_file: Path | None = None
    """The PEM private key of the client certificate."""
    max_body_bytes: PositiveInt = 16 * MIB
    """The maximum size of a request body or message."""

    @field_validator("kafka")
    @classmethod
    def _validate_brokers(cls, brokers: str | None) -> str | None:
        pattern = r"([\w.-]+|\[[\w:.]+\])(:\d{1,5})?"
        if brokers and not all(re.fullmatch(pattern, address.strip()) for address in brokers.split(",")):
            raise ValueError("expected a comma-separated list of HOST:PORT")
        return brokers

    @field_validator("topic", "label_topic", mode="before", check_fields=False)
    @classmethod
    def _split_topics(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple):
            return value
        return [*dict.fromkeys(name for text in texts for name in str(text).replace(",", " ").split())]

    @field_validator("kafka_token_extensions", "mechanism_options", mode="before", check_fields=False)
    @classmethod
    def _parse_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        protocol = self.kafka_security_protocol
        uses_sasl = protocol.startswith("SASL")
        uses_oauth = uses_sasl and self.kafka_sasl_mechanism == "OAUTHBEARER"
        token_sources = [source for source in (self.kafka_token_url, self.kafka_msk_region) if source]
        if uses_oauth and len(token_sources) != 1:
            raise ValueError("OAUTHBEARER needs exactly one of kafka_token_url and kafka_msk_region")
        if token_sources and not uses_oauth:
            raise ValueError(
                "kafka_token_url and kafka_msk_region need kafka_sasl_mechanism OAUTHBEARER "
                "and kafka_security_protocol SASL_SSL"
            )
        if uses_sasl and not (self.kafka_msk_region or (self.kafka_username and self.kafka_password)):
            raise ValueError(f"kafka_security_protocol {protocol} needs kafka_username and kafka_password")
        if self.kafka_password and not uses_sasl:
            raise ValueError("kafka_password is set, so set kafka_security_protocol to SASL_SSL")
        if (self.kafka_ca_file or self.kafka_cert_file) and not protocol.endswith("SSL"):
            raise ValueError("a TLS file is set, so set kafka_security_protocol to SSL or SASL_SSL")
        return self


class Settings(KafkaSettings):
    """The service's settings."""

    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address requires a token or allow_anonymous."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
    state_dir: Path = Path("liquid-state")
    """The directory for snapshots and the embedded log. Replicas do not use it."""
    role: Literal["trainer", "replica"] = "trainer"
    """A trainer trains the model, or is a standby while another one does. A replica only loads its snapshots."""
    name: TopicName | None = None
    """The model's name on Kafka: the prefix of its internal topics and groups. Defaults to the first topic."""
    predict_topic: TopicName | None = None
    """A topic of unlabelled rows to predict."""
    predictions_topic: TopicName | None = None
    """The output topic for predict_topic, by default NAME-predictions. If set, it also gets predictions for events."""
    publish_backlog: bool = False
    """Also publish predictions for the events from before the first start. By default those are only learned."""
    start_at: Annotated[dict[str, str], NoDecode] = Field(default_factory=dict)
    """Where a new model starts to read: earliest, latest, a time, TOPIC=any of those, or TOPIC:PARTITION=OFFSET."""
    champion: TopicName | None = None
    """For a challenger, the name of the model that it may replace. It also learns that model's HTTP messages."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum level of log messages."""

    label_field: str | None = None
    """The dotted path of the label. If set, the topics hold your events, and the service only reads them."""
    id_field: str | None = None
    """The path of the id that joins an event to its label, or @key for the record's key."""
    key_format: KeyFormat = "auto"
    """Whether a record key of 4 or 8 bytes is text or a Java integer. With auto, printable UTF-8 is text."""
    features_field: str | None = None
    """The path of the object that holds the features, such as after or data. Defaults to the whole event."""
    label_topic: TopicNames = ()
    """The comma-separated topics of labels for the events."""
    default_label: bool | int | float | str | None = None
    """The label of a row that receives none within label_after."""
    label_after: PositiveFloat | None = None
    """How long a row waits before it is learned with default_label, such as 30m or 7d."""
    merge_seconds: NonNegativeFloat = 0.1
    """How long a record is delayed in case an earlier one arrives on another partition."""
    schema_registry_url: Url | None = None
    """The schema registry for Avro, Protobuf and JSON Schema records in Confluent's wire format."""
    schema_registry_username: str | None = None
    """The username or API key for the schema registry."""
    schema_registry_password: SecretStr | None = None
    """The password or API secret for the schema registry."""
    schema_registry_ca_file: FilePath | None = None
    """A PEM file of CA certificates to trust for the schema registry instead of the default ones."""

    entities: CommaSeparatedList = ()
    """The comma-separated columns whose window aggregates are added to each row. A+B is one entity of two columns."""
    time_field: str | None = None
    """The column of the event's time, for the window aggregates. Defaults to the record's timestamp."""
    windows: CommaSeparatedList = ()
    """The comma-separated time scales of the window aggregates. Defaults to 1h,1d,7d,30d."""
    numbers: CommaSeparatedList = ()
    """The comma-separated columns that the window aggregates average. Defaults to the first eight numeric ones."""
    max_entities: PositiveInt | None = None
    """The capacity of the window aggregates, by default 10,000,000 entity values. Inactive ones are evicted."""

    key_field: str | None = None
    """The path of a field such as a customer, each value of which gets its own model, or @key for the record's key."""
    shared_model: bool = False
    """Also train one model on all keys, to which a key delegates until its own model predicts better."""
    max_keys: PositiveInt = 100_000
    """The maximum number of keys. The rows of further keys are rejected."""
    max_key_memory_bytes: PositiveInt = 1024 * MIB
    """The approximate memory for the models of the keys. The least recently used ones move to disk."""
    key_threads: PositiveInt | None = None
    """The number of keys that are trained at once. Defaults to the number of cores."""
    models_from: str | None = None
    """A directory or URI of the models that a Spark job publishes. The service loads them, and only predicts."""

    predict_token: SecretStr | None = None
    """The bearer token for predictions."""
    teach_token: SecretStr | None = None
    """The bearer token for /learn, /label, /model, /keys, dead letters, rollback, comparison and promotion."""
    allow_anonymous: bool = False
    """On a non-loopback address, allow unauthenticated requests to the routes whose token is not set."""

    start_from: Path | None = None
    """A file from model.save() or GET /model to use as the initial model. The latter resumes at its offsets."""
    preset: Literal["default", "fast"] = "default"
    """With fast, each voter is one additive model, which takes less time and memory and learns no interactions."""
    mechanism: str = "territories"
    """The delegation mechanism, which selects the voters that learn and predict. An invalid name lists the choices."""
    mechanism_options: Annotated[dict[str, Any], NoDecode] = Field(default_factory=dict)
    """The mechanism's arguments, as JSON: {"k": 2, "window": 50}."""
    n_voters: PositiveInt = 8
    """The number of voters."""
    hidden: Annotated[tuple[PositiveInt, ...], NoDecode] = (64, 64)
    """The widths of each voter's hidden layers, as 64,64."""
    seed: NonNegativeInt = 0
    """The random seed of a new model."""
    columns: Annotated[dict[str, str], NoDecode] = Field(default_factory=dict)
    """Overrides for the inferred column kinds, as zip=category,note=ignore or as JSON."""
    encoder: Annotated[dict[str, str], NoDecode] = Field(default_factory=dict)
    """The frozen encoders for image or text columns, as image=timm/resnet18.a1_in1k,text=... or as JSON."""
    threshold: Probability | None = None
    """With two classes, the minimum probability at which the positive class is predicted."""
    abstain: Probability | None = None
    """The prediction is null if no class reaches this probability."""
    positive: bool | int | float | str | None = None
    """The positive class of two. Defaults to true, 1 or yes, and otherwise to the rarer class."""
    device: str = "cpu"
    """The device for the voters and the encoders: cpu or cuda."""

    snapshot_seconds: PositiveFloat = 2
    """The minimum interval between snapshots while messages arrive."""
    snapshot_bytes_per_second: PositiveInt = MIB // 2
    """On Kafka, the maximum average write rate of snapshots. Larger snapshots are taken less often."""
    keep_snapshots: Annotated[int, Field(ge=2)] = 5
    """The number of newest snapshots to retain."""
    history_hours: NonNegativeFloat = 24
    """How long older snapshots are retained for rollback: one per minute for ten minutes, then one per hour."""
    max_log_bytes: PositiveInt = 2048 * MIB
    """While the embedded log exceeds this size, each new snapshot deletes the oldest one of that history."""
    lease_seconds: Annotated[float, Field(ge=1)] = 8
    """How long a standby waits without a heartbeat from the trainer before it takes over."""
    accept_lost_data: bool = False
    """Continue if unread messages were deleted or the log was replaced. Set it for one start only."""

    max_rows: PositiveInt = 10_000
    """The maximum number of rows in a message."""
    max_features: PositiveInt = 100_000
    """The maximum number of features in the model."""
    max_categories: PositiveInt = 1_000
    """The maximum number of values of one column that get a separate feature."""
    max_classes: PositiveInt = 1_000
    """The maximum number of classes in the model."""
    max_in_flight: PositiveInt = 256
    """The maximum number of requests in progress. Further requests get status 503."""
    max_in_flight_bytes: PositiveInt = 128 * MIB
    """The maximum total size of the request bodies in progress. Further requests get status 503."""
    max_backlog: PositiveInt = 2_000
    """The maximum number of unprocessed messages in the embedded log. Further messages get status 429."""
    max_waiting_rows: PositiveInt = 16_000_000
    """The maximum number of unlearned rows, and of labels without a row, in the label join. The oldest are evicted."""
    max_waiting_bytes: PositiveInt = 16_384 * MIB
    """The maximum size of the rows in the label join, before compression. They are stored on disk."""
    max_waiting_seconds: PositiveFloat | None = None
    """How long the label join retains a row or a label. By default only its capacity limits this."""
    max_idempotency_keys: PositiveInt = 100_000
    """The number of newest idempotency keys to retain."""

    @classmethod
    def from_sources(cls, config: str | None = None, secrets_dir: str | None = None, **flags: Any) -> Self:
        """Merge all sources. Raise a one-line `ValueError` that omits the invalid value, which may be a secret."""
        config = config or os.environ.get("LIQUID_CONFIG")
        secrets_dir = secrets_dir or os.environ.get("LIQUID_SECRETS_DIR")
        if secrets_dir and not Path(secrets_dir).is_dir():
            raise ValueError(f"the secrets directory {secrets_dir} does not exist")
        try:
            file_values = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
            secret_values = SecretsSettingsSource(cls, secrets_dir)()
            environment_values = EnvSettingsSource(cls)()
            return cls(**(file_values | secret_values | environment_values | flags))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{config} is not valid TOML: {error}") from None
        except ValidationError as error:
            problems = (": ".join([*map(str, detail["loc"]), detail["msg"]]) for detail in error.errors())
            raise ValueError("; ".join(problems).replace("Value error, ", "")) from None

    @property
    def model_name(self) -> str:
        return self.name or self.topic[0]

    @property
    def internal_topics(self) -> list[str]:
        return list_internal_topics(self.model_name)

    @property
    def champion_topic(self) -> str | None:
        """The topic of the messages that `champion` accepts over HTTP."""
        return list_internal_topics(self.champion)[0] if self.champion else None

    @property
    def input_settings(self) -> dict[str, Any]:
        """The settings that determine the rows and their labels, as JSON values."""
        topics = {"topic": sorted(self.topic), "label_topic": sorted(self.label_topic)}
        return {name: getattr(self, name) for name in _INPUT_SETTINGS} | topics

    def omit_model_settings(self, replaced_columns: dict[str, str]) -> Self:
        """Return the settings for a promoted model, which omit those that describe the model that it replaced.

        `columns` is omitted while it equals `replaced_columns`, so that it can still be changed later.
        """
        names = {*_MODEL_STRUCTURE_SETTINGS, *(["columns"] if self.columns == replaced_columns else [])}
        return self.model_construct(**{name: getattr(self, name) for name in self.model_fields_set - names})

    @property
    def is_publishing_predictions(self) -> bool:
        return bool(self.label_field and self.predictions_topic)

    @property
    def is_comparable(self) -> bool:
        """Whether the model can be a champion or a challenger."""
        return bool(self.kafka and not self.key_field)

    @property
    def excluded_columns(self) -> set[str]:
        """The paths of the id and the label, relative both to the event and to `features_field`."""
        paths = {path for path in (self.id_field, self.label_field) if path}
        return paths | {path.removeprefix(f"{self.features_field}.") for path in paths}

    @property
    def non_numeric_columns(self) -> set[str]:
        """The columns that are excluded, hold the key, or are declared as a kind other than a number."""
        declared_columns = {name for name, kind in self.columns.items() if kind.strip().lower() != "number"}
        return self.excluded_columns | declared_columns | ({self.key_column} if self.key_field else set())

    @property
    def key_column(self) -> str:
        """The path of `key_field` relative to `features_field`, or the empty string if there is one model."""
        return (self.key_field or "").removeprefix(f"{self.features_field}." if self.features_field else "")

    @property
    def key_spill_directory(self) -> Path:
        return self.state_dir / "idle-models"

    @property
    def key_options(self) -> dict[str, Any]:
        """The arguments of `KeyedClassifier`, except its model."""
        return {
            "key_field": self.key_column,
            "shared": self.shared_model,
            "max_keys": self.max_keys,
            "max_memory_bytes": self.max_key_memory_bytes,
            "spill_directory": self.key_spill_directory,
            "thread_count": self.key_threads,
        }

    @property
    def aggregate_options(self) -> dict[str, Any]:
        """The arguments of `WindowAggregates` that are set, with paths relative to `features_field`."""
        prefix = f"{self.features_field}." if self.features_field else ""
        options = {
            "entities": [[path.removeprefix(prefix) for path in paths] for paths in parse_entities(self.entities)],
            "time_field": self.time_field and self.time_field.removeprefix(prefix),
            "windows": self.windows,
            "numbers": [path.removeprefix(prefix) for path in self.numbers],
            "max_entities": self.max_entities,
        }
        return {name: value for name, value in options.items() if value}

    @property
    def is_anonymous_allowed(self) -> bool:
        """Whether the routes whose token is not set allow unauthenticated requests."""
        return self.allow_anonymous or is_loopback(self.host)

    @field_validator("hidden", mode="before")
    @classmethod
    def _split_hidden_widths(cls, value: Any) -> Any:
        return value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("entities", "windows", "numbers", mode="before")
    @classmethod
    def _split_lists(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        return split_list(texts) if isinstance(texts, list | tuple) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        return parse_column_kinds(texts) if isinstance(texts, list) else value

    @field_validator("encoder", mode="before")
    @classmethod
    def _parse_encoders(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        return parse_encoder_names(texts) if isinstance(texts, list) else value

    @field_validator("start_at", mode="before")
    @classmethod
    def _parse_start_at(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = [f"{target}={position}" for target, position in value.items()]
        return parse_start_positions(value if isinstance(value, list | tuple) else [value])

    @field_validator("mechanism")
    @classmethod
    def _validate_mechanism(cls, name: str) -> str:
        if name == cls.model_fields["mechanism"].default:
            return name
        from liquid_stream.delegation import MECHANISMS, normalize_mechanism_name  # slow to import

        if normalize_mechanism_name(name) not in map(normalize_mechanism_name, MECHANISMS):
            raise ValueError(f"choose from {', '.join(map(normalize_mechanism_name, MECHANISMS))}")
        return normalize_mechanism_name(name)

    @field_validator("label_after", "max_waiting_seconds", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        from liquid_stream.aggregates.durations import parse_duration  # slow to import

        return parse_duration(value)

    @field_validator("default_label", "positive", mode="before")
    @classmethod
    def _parse_label(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", value.lower()):
            return json.loads(value.lower())
        return value

    @field_validator("predict_token", "teach_token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(r"[!-~]+", token.get_secret_value()):
            raise ValueError("a token is one or more ASCII characters with no spaces")
        return token

    @model_validator(mode="after")
    def _validate_authentication(self) -> Self:
        if not (self.is_anonymous_allowed or self.predict_token or self.teach_token):
            raise ValueError(
                f"listening on {self.host} would allow unauthenticated training over the network: "
                "set LIQUID_TEACH_TOKEN and LIQUID_PREDICT_TOKEN, or pass --allow-anonymous"
            )
        if self.teach_token and self.teach_token == self.predict_token:
            raise ValueError("predict_token and teach_token must differ")
        return self

    @model_validator(mode="after")
    def _validate_topics_and_fields(self) -> Self:
        kafka_names = [name for name in _KAFKA_ONLY_SETTINGS if name in self.model_fields_set and getattr(self, name)]
        event_names = [name for name in kafka_names if name in _EVENT_ONLY_SETTINGS]
        if not self.kafka and kafka_names:
            raise ValueError(f"{kafka_names[0]} needs --kafka HOST:PORT")
        if not (self.kafka or self.models_from) and self.role == "replica":
            raise ValueError("a replica needs --kafka HOST:PORT")
        if not self.label_field and event_names:
            raise ValueError(f"{event_names[0]} needs label_field")
        if self.predictions_topic and not (self.predict_topic or self.label_field):
            raise ValueError("predictions_topic needs predict_topic or label_field")
        for first, second in ("default_label", "label_after"), ("schema_registry_username", "schema_registry_password"):
            if (getattr(self, first) is None) != (getattr(self, second) is None):
                raise ValueError(f"{first} and {second} must be set together")
        topics = [name for name in (*self.topic, *self.label_topic, self.predict_topic, self.predictions_topic) if name]
        if len(set(topics)) < len(topics):
            raise ValueError("topic, label_topic, predict_topic and predictions_topic must differ")
        if reserved_topics := set(self.internal_topics).intersection(topics):
            raise ValueError(f"the topic {min(reserved_topics)} is reserved for the model: choose another name")
        return self

    @model_validator(mode="after")
    def _validate_cutover(self) -> Self:
        if self.publish_backlog and not self.predictions_topic:
            raise ValueError("publish_backlog needs predictions_topic")
        if self.champion == self.model_name:
            raise ValueError(f"champion is {self.champion}, which is this model's name: choose another --name")
        named_topics = {target.partition(":")[0] for target in self.start_at if target}
        if unknown_topics := named_topics - {*self.topic, *self.label_topic, self.champion_topic}:
            raise ValueError(f"start_at names {min(unknown_topics)}, which is not in topic or label_topic")
        return self

    @model_validator(mode="after")
    def _validate_aggregates(self) -> Self:
        options = self.aggregate_options
        if not self.entities and (names := options.keys() - {"max_entities"}):
            raise ValueError(f"{min(names)} needs entities")
        entity_columns = itertools.chain.from_iterable(options.get("entities", ()))
        columns = [*entity_columns, *options.get("numbers", ()), options.get("time_field")]
        if reserved_columns := self.excluded_columns.intersection(columns):
            raise ValueError(f"{min(reserved_columns)} is the id_field or the label_field, so it cannot be aggregated")
        return self

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.shared_model and not self.key_field:
            raise ValueError("shared_model needs key_field")
        if self.key_column in self.excluded_columns:
            raise ValueError("key_field must differ from id_field and label_field")
        if self.key_field == RECORD_KEY and not self.label_field:
            raise ValueError(f"key_field {RECORD_KEY} needs label_field")
        return self

    @model_validator(mode="after")
    def _validate_models_from(self) -> Self:
        if not self.models_from:
            return self
        if not self.key_field:
            raise ValueError("models_from needs key_field")
        if names := self.model_fields_set.intersection(_TRAINING_SETTINGS):
            raise ValueError(f"{min(names)} cannot be set with models_from, which serves models as they were published")
        return self


def list_internal_topics(model_name: str) -> list[str]:
    """Return the topics that the service creates for a model, in the order of `ModelTopics`."""
    return [f"{model_name}-{suffix}" for suffix in ("lessons", "snapshots", "waiting", "lease", "dead-letters")]


def parse_start_positions(texts: Iterable[Any]) -> dict[str, str]:
    """Parse the setting `start_at`. A key is TOPIC:PARTITION, TOPIC, or empty for all other topics."""
    positions: dict[str, str] = {}
    for item in split_list(texts):
        target, _, position = map(str.strip, item.rpartition("="))
        if target in positions:
            raise ValueError(f"there is more than one position for {target or 'all topics'}")
        if ":" in target and not re.fullmatch(r"[^:]+:(0|[1-9][0-9]*)=[0-9]+", f"{target}={position}"):
            raise ValueError("write an offset as TOPIC:PARTITION=OFFSET")
        is_literal = ":" in target or position in ("earliest", "latest")
        positions[target] = position if is_literal else _normalize_time(position)
    return positions


def _normalize_time(text: str) -> str:
    """Return a time in ISO 8601 format and in UTC, which is assumed if `text` has no time zone."""
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text)
        utc_time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        if not text.isdigit() and utc_time.timestamp() >= 0:  # 20260131 may be a date or an offset
            return utc_time.isoformat()
    raise ValueError("expected earliest, latest, a time such as 2026-01-31T12:00Z, or TOPIC:PARTITION=OFFSET")


def split_list(texts: Iterable[Any]) -> list[str]:
    """Return the distinct items of comma-separated strings."""
    items = (item.strip() for text in texts for item in str(text).split(","))
    return list(dict.fromkeys(filter(None, items)))


def parse_entities(texts: Iterable[str]) -> list[list[str]]:
    """Return the columns of each entity in strings such as card_id,card_id+merchant_id."""
    return [[column.strip() for column in entity.split("+")] for entity in split_list(texts)]


def parse_column_kinds(texts: list[str]) -> dict[str, str]:
    """Parse the setting `columns` from strings such as zip=category,note=ignore, or from JSON objects."""
    return _parse_column_mapping(texts, r"\w+", "write each column with its kind, as in zip=category,note=ignore")


def parse_encoder_names(texts: list[str]) -> dict[str, str]:
    """Parse the setting `encoder` from strings such as image=timm/resnet18.a1_in1k, or from JSON objects."""
    return _parse_column_mapping(
        texts, r"[^\s,=][^,=]*", "write each column with its encoder, as in image=timm/resnet18.a1_in1k"
    )


def _parse_column_mapping(texts: list[str], value_pattern: str, error_message: str) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for text in texts:
        if text.lstrip().startswith("{"):
            mapping |= json.loads(text)
        elif re.fullmatch(rf"(?:[^=]+= *{value_pattern} *(?:,|$))+", text):
            pairs = re.findall(rf"([^=]+)= *({value_pattern}) *,?", text)
            mapping |= {column.strip(): value.strip() for column, value in pairs}
        else:
            raise ValueError(error_message)
    return mapping


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
