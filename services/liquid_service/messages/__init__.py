"""Decode HTTP request bodies and Kafka records into messages."""

from liquid_service.messages.events import EventReader
from liquid_service.messages.message_types import (
    Event,
    EventBatch,
    KeyCommand,
    Label,
    LateLabels,
    Message,
    MessageFields,
    ServedBatch,
    TrainingBatch,
)
from liquid_service.messages.reader import MessageReader

__all__ = [
    "Event",
    "EventBatch",
    "EventReader",
    "KeyCommand",
    "Label",
    "LateLabels",
    "Message",
    "MessageFields",
    "MessageReader",
    "ServedBatch",
    "TrainingBatch",
]
