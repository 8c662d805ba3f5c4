"""The settings that the label join reads."""

from typing import Protocol

from liquid_service.messages import Label


class JoinSettings(Protocol):
    """A subset of `liquid_service.settings.Settings`, which documents the fields."""

    default_label: Label | None
    label_after: float | None
    max_classes: int
    max_waiting_rows: int
    max_waiting_bytes: int
    max_waiting_seconds: float | None
