"""Create Kafka clients with the service's configuration, and translate their errors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors

from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log.kafka.network import NetworkClientFactory
from liquid_service.log.kafka.oauth import OAuthTokenProvider
from liquid_service.settings import MIB, KafkaSettings

KAFKA_TIMEOUT_SECONDS = 10
_TIMEOUT_MS = KAFKA_TIMEOUT_SECONDS * 1000
_MAX_MANAGED_MESSAGE_BYTES = 8 * MIB
"""The message size limit of Confluent Cloud and MSK Serverless."""


@contextmanager
def translate_kafka_errors() -> Iterator[None]:
    """Convert kafka-python's exceptions to `FatalError` or `UnavailableError`."""
    try:
        yield
    except errors.SaslAuthenticationFailedError as error:
        raise FatalError("Kafka refused the login: check kafka_username and kafka_password") from error
    except errors.AuthorizationError as error:
        raise FatalError(f"Kafka denied access ({error}): grant the ACLs in docs/operations.md") from error
    except errors.UnsupportedCompressionTypeError as error:
        raise UnavailableError("the broker does not support this codec: change kafka_compression") from error
    except errors.KafkaError as error:
        raise UnavailableError(f"Kafka is not available: {error}") from error


class KafkaClientFactory:
    """Creates the admin clients, consumers and producers for one cluster."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.max_message_bytes = max(settings.max_body_bytes, MIB) + MIB
        self.compression = settings.kafka_compression
        tls_files = {
            "ssl_cafile": settings.kafka_ca_file,
            "ssl_certfile": settings.kafka_cert_file,
            "ssl_keyfile": settings.kafka_key_file,
        }
        self._common_config: dict[str, Any] = {
            "bootstrap_servers": [address.strip() for address in str(settings.kafka).split(",")],
            "client_id": "liquid-stream",
            "security_protocol": settings.kafka_security_protocol,
            "request_timeout_ms": _TIMEOUT_MS,
            "bootstrap_timeout_ms": _TIMEOUT_MS // 2,
            "reconnect_backoff_max_ms": 500,
            "retry_backoff_ms": 25,
            **{name: str(path.resolve(strict=True)) for name, path in tls_files.items() if path},
        }
        self._token_provider: OAuthTokenProvider | None = None
        if settings.kafka_token_url or settings.kafka_msk_region:
            self._token_provider = OAuthTokenProvider(settings)
            self._common_config |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": self._token_provider}
        elif settings.kafka_password:
            self._common_config |= {
                "sasl_mechanism": settings.kafka_sasl_mechanism,
                "sasl_plain_username": settings.kafka_username,
                "sasl_plain_password": settings.kafka_password.get_secret_value(),
            }

    def create_admin(self) -> KafkaAdminClient:
        return self._create_client(KafkaAdminClient)

    def create_consumer(self, **config: Any) -> KafkaConsumer:
        defaults = {
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "isolation_level": "read_committed",
            "allow_auto_create_topics": False,
            "metrics_enabled": False,
            "fetch_max_wait_ms": 100,
            "fetch_max_bytes": 8 * MIB,
            "max_partition_fetch_bytes": MIB,
        }
        return self._create_client(KafkaConsumer, **(defaults | config))

    def create_producer(self, **config: Any) -> KafkaProducer:
        defaults = {
            "enable_idempotence": True,
            "allow_auto_create_topics": False,
            "metrics_enabled": False,
            "max_request_size": self.max_message_bytes,
            "max_block_ms": _TIMEOUT_MS,
            "delivery_timeout_ms": _TIMEOUT_MS + 1000,
        }
        return self._create_client(KafkaProducer, **(defaults | config))

    def ensure_topic(self, admin: KafkaAdminClient, name: str, partitions: int = -1, **configs: int | str) -> None:
        """Create a topic unless it exists, with the broker's default replication factor.

        `partitions` is -1 for the broker's default. `configs` are topic configs, with underscores for the dots.
        """
        with translate_kafka_errors():
            if describe_topic(admin, name) is not None:
                return
            for topic_config in self._list_topic_configs(configs):
                try:
                    with suppress(errors.TopicAlreadyExistsError):
                        admin.create_topics({name: {"num_partitions": partitions, "configs": topic_config}})
                    admin.wait_for_topics([name])
                    return
                except (errors.PolicyViolationError, errors.InvalidConfigurationError) as error:
                    last_error = error
        raise FatalError(f"cannot create the topic {name} ({last_error}): create it as in docs/operations.md")

    def _list_topic_configs(self, configs: dict[str, int | str]) -> list[dict[str, str]]:
        """Return the preferred topic config, then fallbacks for a broker whose policy rejects it.

        The fallbacks omit the segment settings, then lower the message size limit, and then omit that too.
        """
        preferred = {key.replace("_", "."): str(value) for key, value in configs.items()}
        required = {key: value for key, value in preferred.items() if not key.startswith("segment.")}
        size_limit = {"max.message.bytes": str(self.max_message_bytes)}
        managed_size_limit = {"max.message.bytes": str(min(self.max_message_bytes, _MAX_MANAGED_MESSAGE_BYTES))}
        return [preferred | size_limit, required | size_limit, required | managed_size_limit, required]

    def _create_client(self, client_class: Any, **config: Any) -> Any:
        if self._token_provider:
            self._token_provider.token()  # inside the client, the cause of a failure would be lost
        network_factory = NetworkClientFactory()
        with translate_kafka_errors():
            try:
                return client_class(kafka_client=network_factory, **(self._common_config | config))
            except errors.KafkaError as error:
                cause = network_factory.close_failed_client()
                if isinstance(cause, errors.SaslAuthenticationFailedError):
                    raise cause from error
                brokers = ", ".join(self._common_config["bootstrap_servers"])
                raise UnavailableError(f"cannot connect to Kafka at {brokers}: {cause or error}") from error


def describe_topic(admin: KafkaAdminClient, topic: str) -> tuple[str, list[int]] | None:
    """Return the topic's id and partition numbers, or None if it does not exist. Before Kafka 2.8 the id is empty."""
    (description,) = admin.describe_topics([topic])
    error_class = errors.for_code(description["error_code"])
    if error_class is errors.UnknownTopicOrPartitionError:
        return None
    if error_class is not errors.NoError:
        raise error_class(topic)
    topic_id = str(description.get("topic_id") or "")
    if not topic_id.strip("0-"):  # the nil UUID
        topic_id = ""
    return topic_id, sorted(partition["partition_index"] for partition in description["partitions"])


def close_producer(producer: KafkaProducer, timeout: float = 1) -> None:
    """Close within `timeout` seconds. In an outage, `producer.close` alone raises and leaves its thread running."""
    try:
        producer.close(timeout)
    except errors.KafkaError:
        producer._sender.force_close()
