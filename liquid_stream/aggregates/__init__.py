"""Features from the recent history of an event's entities, such as its card and its merchant."""

from .window_aggregates import WindowAggregates

__all__ = ["WindowAggregates"]
