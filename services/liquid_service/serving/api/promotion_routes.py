"""The routes that compare a challenger with this model, promote it, and undo the promotion."""

import asyncio
import time
from typing import Annotated

import msgspec
from litestar import Controller, Request

from liquid_service.checkpoints.promotion import (
    Challenger,
    ChampionBehindError,
    UndoRequest,
    compare_states,
    load_challenger,
)
from liquid_service.checkpoints.remote_snapshot import fetch_snapshot
from liquid_service.errors import RejectedError
from liquid_service.log.blob_store import MemoryBlobStore
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.node import Node
from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.handlers import ApiRoute, read_json_body
from liquid_service.serving.api.trainer_requests import TRAINER_TIMEOUT_SECONDS, replace_model, require_trainer
from liquid_service.settings import TOPIC_NAME_PATTERN
from liquid_service.state.comparison import Comparison
from liquid_service.state.score_log import MAX_SCORED_ROWS
from liquid_service.state.trainer_state import SnapshotInfo, TrainerState

_RETRY_INTERVAL_SECONDS = 0.1
_EXAMPLE = {"challenger": "challenger"}


class PromotionRequest(msgspec.Struct, forbid_unknown_fields=True):
    """`challenger` is the setting `name` of another model on the same topics."""

    challenger: Annotated[str, msgspec.Meta(pattern=TOPIC_NAME_PATTERN)]


class ComparisonRequest(PromotionRequest):
    """Compare on at most `rows` of the newest rows that both models have scored."""

    rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_SCORED_ROWS)] = MAX_SCORED_ROWS


class PromotionController(Controller):
    tags = ("Operate",)

    @ApiRoute("POST", "/compare", access_level="teach", request_type=ComparisonRequest, request_example=_EXAMPLE)
    async def compare_models(self, request: Request) -> Comparison:
        """Compare a challenger with this model on the same mature rows, as of their newest snapshots."""
        comparison_request = await read_json_body(request, ComparisonRequest)
        return await asyncio.to_thread(_compare_models, get_context(request).node, comparison_request)

    @ApiRoute("POST", "/promote", access_level="teach", request_type=PromotionRequest, request_example=_EXAMPLE)
    async def promote_challenger(self, request: Request) -> SnapshotInfo:
        """Replace this model with a challenger. Responds with the new snapshot once it is durable."""
        node = get_context(request).node
        name = (await read_json_body(request, PromotionRequest)).challenger
        require_trainer(node)
        challenger = await asyncio.to_thread(_fetch_challenger, node, name, needs_blobs=True)
        deadline = time.monotonic() + TRAINER_TIMEOUT_SECONDS
        while True:
            try:
                return await replace_model(node, challenger)
            except ChampionBehindError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    @ApiRoute("POST", "/promote/undo", access_level="teach", request_type=PromotionRequest, request_example=_EXAMPLE)
    async def undo_promotion(self, request: Request) -> SnapshotInfo:
        """Restore the model that a challenger replaced. It then learns the records that it has missed."""
        name = (await read_json_body(request, PromotionRequest)).challenger
        return await replace_model(get_context(request).node, UndoRequest(name))


def _fetch_challenger(node: Node, name: str, needs_blobs: bool) -> Challenger:
    settings = node.settings
    if settings.key_field:
        raise RejectedError(
            "key_field is set, and a comparison or a promotion needs one model for all rows", "conflict"
        )
    if not isinstance(node.log, KafkaLog):
        raise RejectedError("a challenger must read the same log as the champion, which needs --kafka", "conflict")
    if name == settings.model_name:
        raise RejectedError(f'"challenger": {name} is the name of this model, which is the champion')
    blobs = MemoryBlobStore()
    snapshot = fetch_snapshot(node.log, name, blobs if needs_blobs else None)
    return load_challenger(name, snapshot, blobs, settings)


def _compare_models(node: Node, request: ComparisonRequest) -> Comparison:
    challenger = _fetch_challenger(node, request.challenger, needs_blobs=False)
    assert isinstance(node.log, KafkaLog)
    champion = TrainerState.from_bytes(fetch_snapshot(node.log, node.settings.model_name, None), node.settings)
    return compare_states(champion, challenger.state, request.rows)
