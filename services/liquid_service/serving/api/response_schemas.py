"""The response bodies that are specific to HTTP. Those common to all transports are in `messages.schemas`."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from liquid_service.join.health import LabelHealth
from liquid_service.messages.message_types import Label
from liquid_service.state.trainer_state import SnapshotInfo


class AcceptedResponse(Struct):
    rows: int
    partition: int
    offset: int


class StatusResponse(Struct):
    role: Literal["trainer", "standby", "replica"]
    ready: bool
    log_up: bool
    lag: int | None
    staleness: float | None
    snapshot: SnapshotInfo | None
    accuracy: float | None
    paused: str | None = None
    scores: dict[str, Label] = {}
    estimated_scores: dict[str, Label] = {}
    rows_learned: int = 0
    keys: int | UnsetType = UNSET
    model_version: int = 0
    offsets: dict[str, int] = {}
    labels: list[Label] = []
    features: int = 0
    columns: dict[str, str] = {}
    missing: dict[str, int] = {}
    column_problems: list[dict[str, str]] = []
    students: list[int] = []
    experts: list[int] = []
    learner_weights: dict[str, float] = {}
    drifts: dict[str, int] = {}
    latest_drifts: list[dict[str, Any]] = []
    contexts: list[dict[str, Any]] = []
    shifted_columns: list[dict[str, Any]] = []
    sampled_rows: int = 0
    rejected: int = 0
    unreadable_fields: dict[str, int] = {}
    retries: int = 0
    late_labels: dict[str, int] = {}
    label_health: LabelHealth | None = None


class HealthResponse(Struct):
    status: str


class SnapshotsResponse(Struct):
    snapshots: list[SnapshotInfo]


class DeadLetterSummary(Struct):
    topic: str
    partition: int
    offset: int
    code: str
    reason: str
    preview: str


class DeadLettersResponse(Struct):
    dead_letters: list[DeadLetterSummary]


class ErrorResponse(Struct):
    error: str
