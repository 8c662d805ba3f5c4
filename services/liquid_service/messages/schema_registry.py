"""Decode Confluent's wire format: a zero byte, a 4-byte schema id, and an Avro, Protobuf or JSON payload."""

import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.messages.avro_format import build_avro_decoder
from liquid_service.messages.field_presence import FieldPaths, build_field_paths
from liquid_service.messages.unreadable import UnreadableField, encode_document
from liquid_service.settings import Settings

_HEADER_BYTES = 5
_UNKNOWN_SCHEMA_ERROR_CODE = 40403
_INACCESSIBLE_STATUS_CODES = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_NEGATIVE_CACHE_SECONDS = 1
"""The time before a schema id that the registry did not have is requested again."""
_match_context_prefix = re.compile(r":\.[^:]*:").match


class DecodedRecord(NamedTuple):
    """A record as JSON. `schema_type` is AVRO, PROTOBUF or JSON."""

    json_text: bytes
    unreadable_fields: list[UnreadableField]
    schema_type: str


class _SchemaKey(NamedTuple):
    """An id is unique only within a schema context, which the registry determines from the subject."""

    schema_id: int
    subject: str | None
    is_key: bool


type _RecordDecoder = Callable[[bytes], DecodedRecord]


class SchemaRegistry:
    """Decodes each record with its writer's schema, so any schema evolution is supported."""

    def __init__(self, settings: Settings) -> None:
        password = settings.schema_registry_password
        connection_options = {
            "url": settings.schema_registry_url,
            "basic.auth.user.info": password and f"{settings.schema_registry_username}:{password.get_secret_value()}",
            "ssl.ca.location": settings.schema_registry_ca_file and str(settings.schema_registry_ca_file),
        }
        config = {name: value for name, value in connection_options.items() if value}
        self._client = SchemaRegistryClient(config | {"timeout": 5, "max.retries": 0})
        self._field_paths = build_field_paths(settings)
        self._decoders: dict[_SchemaKey, _RecordDecoder] = {}
        self._negative_cache_entry: tuple[_SchemaKey | None, float] = (None, 0.0)
        """The most recent unknown schema, and the monotonic time at which the entry expires."""

    def decode_record(self, record: bytes, topic: str | None, is_key: bool = False) -> DecodedRecord:
        """Convert a framed key or value of `topic` to JSON. In a Protobuf value, an unset label or id becomes null.

        Raises
        ------
        RejectedError
            If the record is invalid or its schema id is unknown.
        UnavailableError
            If the registry fails or returns an unusable schema.
        """
        subject = topic and f"{topic}-{'key' if is_key else 'value'}"
        schema_key = _SchemaKey(int.from_bytes(record[1:_HEADER_BYTES]), subject, is_key)
        if schema_key not in self._decoders:
            self._decoders[schema_key] = self._load_decoder(schema_key)
        try:
            return self._decoders[schema_key](record)
        except Exception as error:  # the decoders have no common exception type
            raise RejectedError(
                f"the record cannot be read by the schema {schema_key.schema_id}: {error!r}", "malformed"
            ) from None

    def _load_decoder(self, schema_key: _SchemaKey) -> _RecordDecoder:
        schema_id = schema_key.schema_id
        unknown_schema_key, expiry_time = self._negative_cache_entry
        if schema_key != unknown_schema_key or time.monotonic() > expiry_time:
            try:
                schema, imports = self._fetch_schema(schema_id, schema_key.subject)
                return _build_decoder(schema, imports, FieldPaths() if schema_key.is_key else self._field_paths)
            except Exception as error:
                if not (isinstance(error, SchemaRegistryError) and error.error_code == _UNKNOWN_SCHEMA_ERROR_CODE):
                    raise UnavailableError(f"the schema registry gave no usable schema {schema_id}: {error}") from None
            self._negative_cache_entry = (schema_key, time.monotonic() + _NEGATIVE_CACHE_SECONDS)
        raise RejectedError(f"the schema registry has no schema {schema_id}: check schema_registry_url", "malformed")

    def _fetch_schema(self, schema_id: int, subject: str | None) -> tuple[Schema, dict[str, str]]:
        """Return a schema, and the text of each schema that it references transitively, in dependency order."""
        try:
            schema = self._client.get_schema(schema_id, subject)
        except SchemaRegistryError as error:
            if subject is None or error.http_status_code not in _INACCESSIBLE_STATUS_CODES:
                raise
            return self._fetch_schema(schema_id, None)  # the producer may name its subjects after records, not topics
        schema_format = None
        if schema.schema_type == "PROTOBUF":  # some registries reject this format for any other type
            schema_format = "serialized"
            schema = self._client.get_schema(schema_id, subject, schema_format)
        imports: dict[str, str] = {}
        if schema.references and schema.schema_type != "JSON":
            self._fetch_references(schema, self._fetch_context_prefix(schema_id, subject), schema_format, imports)
        return schema, imports

    def _fetch_context_prefix(self, schema_id: int, subject: str | None) -> str:
        """Return the prefix of the subjects in the schema's context, which is empty for the default context."""
        try:
            versions = self._client.get_schema_versions(schema_id, subject, deleted=True)
        except SchemaRegistryError as error:
            if error.http_status_code not in _INACCESSIBLE_STATUS_CODES:
                raise
            return ""
        return _get_context_prefix(str(versions[0].subject)) if versions else ""

    def _fetch_references(
        self, schema: Schema, context_prefix: str, schema_format: str | None, imports: dict[str, str]
    ) -> None:
        """Add the schemas that `schema` references to `imports` by name, depth first.

        A reference whose subject has no context is relative to `context_prefix`, the context of `schema`.
        """
        for reference in schema.references or ():
            if reference.name not in imports:
                subject = str(reference.subject)
                if not _get_context_prefix(subject):
                    subject = context_prefix + subject
                version = self._client.get_version(subject, int(reference.version or 0), True, schema_format)
                self._fetch_references(version.schema, _get_context_prefix(subject), schema_format, imports)
                imports[str(reference.name)] = str(version.schema.schema_str)


def _get_context_prefix(subject: str) -> str:
    match = _match_context_prefix(subject)
    return match[0] if match else ""


def _build_decoder(schema: Schema, imports: dict[str, str], field_paths: FieldPaths) -> _RecordDecoder:
    if schema.schema_type == "JSON":
        return lambda record: DecodedRecord(record[_HEADER_BYTES:], [], "JSON")
    if schema.schema_type == "PROTOBUF":
        from liquid_service.messages.protobuf_format import ProtobufDecoder  # slow to import

        decoder = ProtobufDecoder(str(schema.schema_str), imports, field_paths)
        return lambda record: DecodedRecord(*encode_document(decoder.decode_record(record)), "PROTOBUF")
    decode_payload = build_avro_decoder(str(schema.schema_str), imports)
    return lambda record: DecodedRecord(*encode_document(decode_payload(record[_HEADER_BYTES:])), "AVRO")
