"""Decode the JSON of events that have no registry schema, in the dialects that connectors and serializers write."""

from contextlib import suppress
from typing import Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.connect_envelope import convert_payload, is_connect_envelope
from liquid_service.messages.json_format import decode_json
from liquid_service.messages.limits import MessageLimits
from liquid_service.messages.type_tags import may_have_type_tags, remove_type_tags, should_remove_type_tags
from liquid_service.messages.unreadable import UnreadableField
from liquid_service.settings import Settings


class DocumentDecoder:
    """Removes Kafka Connect's envelope and type tags, unless a path in the settings names them."""

    def __init__(self, settings: Settings, limits: MessageLimits) -> None:
        self._limits = limits
        self._should_remove_type_tags = should_remove_type_tags(settings)
        paths = (settings.features_field, settings.label_field, settings.id_field)
        self._is_payload_in_paths = any(f"{path}.".lower().startswith("payload.") for path in paths)

    def decode_document(self, json_text: bytes) -> tuple[Any, list[UnreadableField]]:
        """Raises RejectedError if `json_text` is invalid or exceeds a limit."""
        document = decode_json(json_text, msgspec.json.decode, self._limits)
        if is_connect_envelope(document):
            return convert_payload(document, is_nested=self._is_payload_in_paths)
        if self._should_remove_type_tags and may_have_type_tags(json_text):
            document = remove_type_tags(document)
        return document, []

    def decode_embedded_object(self, text: str) -> Any:
        """Return the object whose JSON is `text`, or `text` itself if it is not a valid JSON object."""
        if text.lstrip().startswith("{"):
            json_text = text.encode()
            with suppress(RejectedError):
                document = decode_json(json_text, msgspec.json.decode, self._limits)
                return remove_type_tags(document) if self._should_remove_type_tags else document
        return text
