"""The part of a `ServingView` that only a service with a model per key has."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from liquid_service.state.keyed_aggregates import KeyedAggregates
from liquid_stream import KeyedClassifier, WindowAggregates
from liquid_stream.keyed import KeyStatistics


class KeyedView(NamedTuple):
    """The models of the keys at one time.

    Attributes
    ----------
    classifier
        A frozen copy.
    rows_learned
        The sum over `statistics`.
    export_key
        Returns the current model of a key, or None if it has none.
    aggregates
        The window aggregates, if the keys have separate ones.
    """

    classifier: KeyedClassifier
    statistics: Mapping[str, KeyStatistics]
    rows_learned: int
    export_key: Callable[[str], bytes | None]
    aggregates: KeyedAggregates | None = None

    def select_aggregates(self, key: str) -> WindowAggregates | None:
        """Return the aggregates of `key`, which are empty if it has had no event. None if the keys have none."""
        if self.aggregates is None:
            return None
        return self.aggregates.get_aggregates(key) or self.aggregates.create_aggregates()
