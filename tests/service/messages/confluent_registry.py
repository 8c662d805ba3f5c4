"""A mock of Confluent Schema Registry, written from its API reference and its source."""

import json
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient

SCHEMA_NOT_FOUND = 404, {"error_code": 40403, "message": "Schema not found"}
NOT_FOUND = 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


@dataclass
class SubjectVersion:
    """`context` is a prefix such as `:.staging:`, or empty for the default context."""

    context: str
    name: str
    version: int
    schema_id: int
    definition: dict

    @property
    def subject(self):
        return self.context + self.name


def split_subject(subject):
    context, separator, name = subject.rpartition(":")
    return context + separator, name


class ConfluentRegistry:
    """Differs from Apicurio in these respects, as Confluent's registry does.

    - Each context numbers its schemas independently.
    - An unqualified subject is looked up in the default context, and then in the others.
    - A Protobuf schema is a descriptor only with `format=serialized`. The mock's text form is only a comment.
    - That format is an error for other schema types, as in older releases.

    Attributes
    ----------
    forbidden_subjects
        Subjects that the client is not authorized to read.
    """

    url = None

    def __init__(self):
        self.forbidden_subjects = set()
        self._versions = []

    def create_client(self):
        return SchemaRegistryClient({"url": self.url})

    def create_handler_class(self):
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def get_response(self):
                url = urlsplit(self.path)
                segments = [unquote(segment) for segment in url.path.strip("/").split("/")]
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                status, response = registry.handle_request(self.command, segments, dict(parse_qsl(url.query)), body)
                return status, json.dumps(response).encode()

        return Handler

    def register_schema(self, subject, definition, schema_id=None):
        """Return the id. `definition` has the `schema`, and optionally the `schemaType` and the `references`."""
        context, name = split_subject(subject)
        context_versions = [entry for entry in self._versions if entry.context == context]
        schema_id = schema_id or 1 + max((entry.schema_id for entry in context_versions), default=0)
        version = 1 + sum(entry.name == name for entry in context_versions)
        self._versions.append(SubjectVersion(context, name, version, schema_id, definition))
        return schema_id

    def handle_request(self, method, segments, query, body):
        if query.get("subject") in self.forbidden_subjects:
            return 403, {"error_code": 40301, "message": "User is denied operation Read on Subject"}
        match method, segments:
            case "POST", ["subjects", subject, "versions"]:
                return 200, {"id": self.register_schema(subject, body)}
            case "GET", ["subjects", subject, "versions", version]:
                entry = self._find_in_contexts(subject, lambda entry: entry.version == int(version))
                return self._format_schema(entry, query) if entry else NOT_FOUND
            case "GET", ["schemas", "ids", schema_id]:
                entry = self._find_by_id(int(schema_id), query.get("subject", ""))
                return self._format_schema(entry, query) if entry else SCHEMA_NOT_FOUND
            case "GET", ["schemas", "ids", schema_id, "versions"]:
                entry = self._find_by_id(int(schema_id), query.get("subject", ""))
                return (200, [{"subject": entry.subject, "version": entry.version}]) if entry else SCHEMA_NOT_FOUND
        return NOT_FOUND

    def _find_in_contexts(self, subject, predicate):
        context, name = split_subject(subject)
        entries = [entry for entry in self._versions if entry.name == name and predicate(entry)]
        in_context = [entry for entry in entries if entry.context == context]
        return next(iter(in_context if context else in_context + entries), None)

    def _find_by_id(self, schema_id, subject):
        context, _ = split_subject(subject)
        in_context = (entry for entry in self._versions if (entry.context, entry.schema_id) == (context, schema_id))
        return self._find_in_contexts(subject, lambda entry: entry.schema_id == schema_id) or next(in_context, None)

    def _format_schema(self, entry, query):
        is_protobuf = entry.definition.get("schemaType") == "PROTOBUF"
        is_serialized = query.get("format") == "serialized"
        if is_serialized and not is_protobuf:
            return 500, {"error_code": 500, "message": "Format not supported: serialized"}
        text_form = {"schema": "// canonical text"} if is_protobuf and not is_serialized else {}
        identity = {"subject": entry.subject, "version": entry.version, "id": entry.schema_id}
        return 200, entry.definition | identity | text_form
