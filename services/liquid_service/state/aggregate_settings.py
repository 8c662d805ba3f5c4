"""Create and configure the window aggregates according to the settings."""

from typing import Any, Protocol

from liquid_service.errors import NEW_MODEL_HINT, FatalError
from liquid_stream import WindowAggregates


class AggregateSettings(Protocol):
    """A subset of `liquid_service.settings.Settings`, which documents the members."""

    @property
    def aggregate_options(self) -> dict[str, Any]: ...

    @property
    def non_numeric_columns(self) -> set[str]: ...


def create_aggregates(settings: AggregateSettings) -> WindowAggregates | None:
    """Return new aggregates, or None if `settings` has no entities."""
    options: dict[str, Any] = {"time_field": None} | settings.aggregate_options
    return WindowAggregates(**options) if "entities" in options else None


def apply_aggregate_settings(aggregates: WindowAggregates, settings: AggregateSettings) -> None:
    """Apply the capacity and the column kinds. Raise `FatalError` if any other setting differs from the saved one."""
    options = settings.aggregate_options
    configured = WindowAggregates(**aggregates.settings | options).settings
    for name, value in aggregates.settings.items():
        if name != "max_entities" and configured[name] != value:
            raise FatalError(
                f"the setting {name} is {configured[name]}, but the snapshot was trained with {value}. "
                f"Restore that value or omit the setting. {NEW_MODEL_HINT}"
            )
    aggregates.max_entities = configured["max_entities"]
    aggregates.exclude_columns(settings.non_numeric_columns)
