"""The routes for status, health, metrics, snapshots and rollback."""

import asyncio
from concurrent.futures import Future
from itertools import islice
from typing import Annotated

import msgspec
from litestar import Controller, MediaType, Request, Response
from litestar.params import QueryParameter

from liquid_service.checkpoints.remote_snapshot import fetch_snapshot
from liquid_service.checkpoints.rollback import RollbackRequest
from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.log.blob_store import MemoryBlobStore
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.messages.unreadable import select_unreadable_counts
from liquid_service.monitoring import LIVE_PAGE_HEADERS, LIVE_PAGE_HTML
from liquid_service.monitoring.live_data import (
    serialize_column_problems,
    serialize_contexts,
    serialize_drifts,
    serialize_shifts,
)
from liquid_service.monitoring.monitor import LATE_LABEL_OUTCOMES
from liquid_service.node import Node
from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.handlers import ANY_MEDIA_TYPE, ApiRoute, read_json_body
from liquid_service.serving.api.response_schemas import (
    DeadLettersResponse,
    DeadLetterSummary,
    HealthResponse,
    SnapshotsResponse,
    StatusResponse,
)
from liquid_service.serving.api.trainer_requests import replace_model, wait_for_trainer
from liquid_service.state.model_export import export_model_with_state
from liquid_service.state.trainer_state import SnapshotInfo, TrainerState

_MAX_LISTED_COLUMNS = 1_000
_MAX_LISTED_DRIFTS = 10
_MAX_LISTED_DEAD_LETTERS = 100
_DEAD_LETTER_PREVIEW_BYTES = 1_000
_ROLLBACK_EXAMPLE = {"snapshot": 0, "mode": "relearn"}
"""There is never a snapshot 0, so executing the example changes nothing."""

ModelOnly = Annotated[bool, QueryParameter(description="Omit the offsets and the rows of the label join.")]


class AdminController(Controller):
    tags = ("Operate",)

    @ApiRoute("GET", "/status", access_level="read")
    async def get_status(self, request: Request) -> StatusResponse:
        """Get the state of this process and of the model that it serves."""
        return _build_status(get_context(request).node)

    @ApiRoute("GET", "/healthz", access_level="public")
    async def get_health(self, request: Request) -> HealthResponse:
        """Check liveness: 503 if a thread has failed and the service needs a restart, but not in a broker outage."""
        return _check_health(get_context(request).node)

    @ApiRoute("GET", "/readyz", access_level="public")
    async def get_readiness(self, request: Request) -> HealthResponse:
        """Check readiness: 200 if the process is healthy and has loaded a model."""
        node = get_context(request).node
        node.require_view()
        return _check_health(node)

    @ApiRoute("GET", "/metrics", access_level="read", media_type=ANY_MEDIA_TYPE)
    async def get_metrics(self, request: Request) -> Response[bytes]:
        """Get the Prometheus metrics."""
        monitor = get_context(request).node.monitor
        body, content_type = await asyncio.to_thread(monitor.render_metrics, request.headers.get("accept", ""))
        # Passed as media_type, the value would get a second charset parameter.
        return Response(body, headers={"Content-Type": content_type})

    @ApiRoute("GET", "/", access_level="public", media_type=ANY_MEDIA_TYPE)
    async def get_live_page(self) -> Response[bytes]:
        """Get the live page."""
        return Response(LIVE_PAGE_HTML, media_type=MediaType.HTML, headers=LIVE_PAGE_HEADERS)

    @ApiRoute("GET", "/live.json", access_level="read")
    async def get_live_data(self, request: Request) -> Response[dict]:
        """Get the data that the live page displays."""
        encoded_data = await asyncio.to_thread(get_context(request).node.monitor.render_live_data)
        return Response(encoded_data)  # type: ignore[arg-type]

    @ApiRoute("GET", "/dead-letters", access_level="teach")
    async def list_dead_letters(self, request: Request) -> DeadLettersResponse:
        """List the newest 100 dead letters. A dead letter becomes visible with the next snapshot."""
        log = get_context(request).node.log
        dead_letters = await asyncio.to_thread(log.read_dead_letters, _MAX_LISTED_DEAD_LETTERS)
        summaries = [
            DeadLetterSummary(
                topic=dead_letter.topic,
                partition=dead_letter.partition,
                offset=dead_letter.offset,
                code=dead_letter.code,
                reason=dead_letter.reason,
                preview=dead_letter.value[:_DEAD_LETTER_PREVIEW_BYTES].decode(errors="replace"),
            )
            for dead_letter in dead_letters
        ]
        return DeadLettersResponse(summaries)

    @ApiRoute("GET", "/snapshots", access_level="read")
    async def list_snapshots(self, request: Request) -> SnapshotsResponse:
        """List the snapshots in this process's state directory, oldest first."""
        snapshot_directory = get_context(request).node.snapshot_directory
        if snapshot_directory is None:
            raise RejectedError("a replica stores no snapshots: send the request to the trainer", "conflict")
        return SnapshotsResponse(await asyncio.to_thread(snapshot_directory.list_snapshots))

    @ApiRoute("GET", "/model", access_level="teach", media_type=ANY_MEDIA_TYPE)
    async def download_model(self, request: Request, model_only: ModelOnly = False) -> Response[bytes]:
        """Download the served model as a file for LiquidClassifier.load and --start-from.

        The file also has the offsets and the rows of the label join, from which another service resumes.
        """
        node = get_context(request).node
        if node.require_view().keys:
            raise RejectedError("there is a model per key: download one with GET /keys/export?key=KEY", "conflict")
        follower_state = node.follower_state
        if follower_state is None:
            future: Future[bytes] = Future()
            export_model = TrainerState.export_model if model_only else export_model_with_state
            node.controls.download_requests.put((export_model, future))
            model_bytes = await wait_for_trainer(future)
        elif model_only:
            model_bytes = await asyncio.to_thread(follower_state.export_model)
        else:
            model_bytes = await asyncio.to_thread(_export_newest_snapshot, node)
        return Response(model_bytes, media_type="application/octet-stream")

    @ApiRoute(
        "POST", "/rollback", access_level="teach", request_type=RollbackRequest, request_example=_ROLLBACK_EXAMPLE
    )
    async def roll_back(self, request: Request) -> SnapshotInfo:
        """Roll back to a snapshot. Responds with the new snapshot once it is durable; replicas then load it."""
        return await replace_model(get_context(request).node, await read_json_body(request, RollbackRequest))


def _export_newest_snapshot(node: Node) -> bytes:
    """Export from Kafka, since a follower has no label join."""
    if not isinstance(node.log, KafkaLog):
        raise UnavailableError("the trainer is waiting for the embedded log")
    blobs = MemoryBlobStore()
    state = TrainerState.from_bytes(fetch_snapshot(node.log, node.settings.model_name, blobs), node.settings)
    state.open_join(blobs)
    return export_model_with_state(state)


def _check_health(node: Node) -> HealthResponse:
    if node.fatal_error:
        raise UnavailableError("a thread has failed; see the service's log")
    return HealthResponse("ok")


def _build_status(node: Node) -> StatusResponse:
    view = node.view
    partition_lags = node.get_lag()
    recent_scores = node.monitor.get_recent_scores()
    process_status = StatusResponse(
        role=node.role,
        ready=view is not None and node.fatal_error is None,
        log_up=node.log.is_available,
        lag=sum(partition_lags.values()) if partition_lags else None,
        staleness=node.log.staleness_seconds,
        snapshot=node.snapshot_info,
        accuracy=recent_scores.get("accuracy"),
        paused=node.controls.pause_reason,
    )
    if view is None:
        return process_status
    model = view.model
    inputs = node.monitor.compare_inputs(model)
    return msgspec.structs.replace(
        process_status,
        rows_learned=view.rows_learned,
        keys=len(view.keys.statistics) if view.keys else msgspec.UNSET,
        model_version=view.version,
        offsets=view.offsets,
        labels=model.labels,
        features=len(model.features),
        columns={str(column): kind for column, kind in islice(model.kinds.items(), _MAX_LISTED_COLUMNS)},
        missing={str(column): count for column, count in islice(model.missing.items(), _MAX_LISTED_COLUMNS)},
        column_problems=serialize_column_problems(model.column_problems[:_MAX_LISTED_COLUMNS]),
        students=model.students,
        experts=model.experts,
        learner_weights=model.learner_weights,
        drifts=model.drift_counts,
        scores={name: score for name, score in recent_scores.items() if name not in ("accuracy", "recall")},
        latest_drifts=serialize_drifts(model)[-_MAX_LISTED_DRIFTS:],
        contexts=serialize_contexts(model),
        shifted_columns=serialize_shifts(inputs.shifts[:_MAX_LISTED_COLUMNS]),
        sampled_rows=inputs.row_count,
        estimated_scores=node.monitor.compute_estimates(model),
        rejected=view.counts["rejected"],
        unreadable_fields=select_unreadable_counts(view.counts),
        retries=view.counts["retries"],
        late_labels={name: view.counts[name] for name in ("waiting", "labelled", "early", *LATE_LABEL_OUTCOMES)},
        label_health=view.label_health,
    )
