"""The state of a service process at one instant."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from liquid_service.join.health import LabelHealth
from liquid_service.monitoring.key_overview import KeyOverview

if TYPE_CHECKING:
    from liquid_stream import LiquidClassifier

NodeRole = Literal["trainer", "standby", "replica"]


@dataclass(frozen=True)
class NodeStatus:
    """The state that a node reports to its monitor."""

    role: NodeRole
    model: LiquidClassifier | None = None
    """The frozen copy that serves requests."""
    key_rows_learned: int | None = None
    """With a model per key, the sum of their rows."""
    get_key_overview: Callable[[], KeyOverview | None] = lambda: None
    """It returns None without a model per key. It is a function because it makes a pass over all keys."""
    model_version: int = 0
    lag: Mapping[str, int] = field(default_factory=dict)
    """The number of messages that the trainer has not yet read, by partition."""
    snapshot_time: float | None = None
    """The Unix time at which the newest snapshot was created."""
    staleness_seconds: float | None = None
    """The time since a follower last confirmed that it had the trainer's newest model."""
    join_counts: Counter[str] = field(default_factory=Counter)
    """The outcome counts of the label join, and the number of rows and labels that it buffers."""
    label_health: LabelHealth | None = None
    is_log_available: bool = True
    error_message: str | None = None
    """A sentence that describes why the process cannot train or write snapshots."""

    @property
    def rows_learned(self) -> int:
        if self.key_rows_learned is not None:
            return self.key_rows_learned
        return self.model.rows_learned if self.model else 0
