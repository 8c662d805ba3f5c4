"""The routes that list, inspect, export, roll back and delete the models of single keys."""

import asyncio
import heapq
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from litestar import Controller, Request, Response
from litestar.params import QueryParameter

from liquid_service.errors import RejectedError
from liquid_service.messages import KeyCommand, Label
from liquid_service.messages.key_commands import encode_key_command
from liquid_service.monitoring.live_data import serialize_column_problems, serialize_drifts
from liquid_service.node import Node
from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.handlers import ANY_MEDIA_TYPE, ApiRoute, read_body
from liquid_service.state.keyed_models import read_saved_key
from liquid_service.state.keyed_view import KeyedView
from liquid_service.state.trainer_state import read_snapshot_manifest
from liquid_stream import LiquidClassifier, SnapshotError
from liquid_stream.keyed import KeyStatistics, normalize_key
from liquid_stream.parsing.names import abbreviate_name

MAX_LISTED_KEYS = 1_000
_MAX_LISTED_COLUMNS = 1_000
_MAX_LISTED_DRIFTS = 10

KeyParameter = Annotated[str, QueryParameter(name="key", description="The value of key_field.")]
AfterParameter = Annotated[str, QueryParameter(name="after", description="List only the keys that sort after this.")]


class KeyRequest(msgspec.Struct, forbid_unknown_fields=True):
    key: str | int


class KeyRollbackRequest(KeyRequest):
    """Restore the model that `key` had in `snapshot`."""

    snapshot: int


@dataclass(frozen=True)
class KeySummary(KeyStatistics):
    key: str


@dataclass(frozen=True)
class KeyDetails(KeySummary):
    labels: list[Label]
    columns: dict[str, str]
    column_problems: list[dict[str, str]]
    latest_drifts: list[dict[str, Any]]


class KeysResponse(msgspec.Struct):
    """One page of keys. `next_after` is the `after` of the next page, or null if this is the last."""

    key_count: int
    keys: list[KeySummary]
    next_after: str | None


class CommandResponse(msgspec.Struct):
    """The position of the command in the log. It has been applied once `offsets` in /status has passed it."""

    partition: int
    offset: int


class KeyController(Controller):
    path = "/keys"
    tags = ("Keys",)

    @ApiRoute("GET", "/", access_level="teach")
    async def list_keys(self, request: Request, after: AfterParameter = "") -> KeysResponse:
        """List up to 1,000 keys in sorted order, with their statistics."""
        return await asyncio.to_thread(_list_keys, _require_keys(get_context(request).node), after)

    @ApiRoute("GET", "/inspect", access_level="teach")
    async def inspect_key(self, request: Request, key: KeyParameter) -> KeyDetails:
        """Get one key's statistics, labels, columns and latest drifts."""
        return await asyncio.to_thread(_inspect_key, _require_keys(get_context(request).node), key)

    @ApiRoute("GET", "/export", access_level="teach", media_type=ANY_MEDIA_TYPE)
    async def export_key(self, request: Request, key: KeyParameter) -> Response[bytes]:
        """Download one key's model as a file for LiquidClassifier.load."""
        model_bytes = await asyncio.to_thread(_export_key, _require_keys(get_context(request).node), key)
        return Response(model_bytes, media_type="application/octet-stream")

    @ApiRoute(
        "POST",
        "/rollback",
        access_level="teach",
        request_type=KeyRollbackRequest,
        request_example={"key": "", "snapshot": 0},
    )
    async def roll_back_key(self, request: Request) -> CommandResponse:
        """Restore one key's model from a snapshot. Responds once the command is durable in the log."""
        rollback = await _decode_body(request, KeyRollbackRequest)
        key = normalize_key(rollback.key)
        model_bytes = await asyncio.to_thread(_read_key_snapshot, get_context(request).node, key, rollback.snapshot)
        return await _submit_command(request, KeyCommand(key, model_bytes))

    @ApiRoute("POST", "/delete", access_level="teach", request_type=KeyRequest, request_example={"key": ""})
    async def delete_key(self, request: Request) -> CommandResponse:
        """Delete one key's model, waiting rows and aggregates. Responds once the command is durable in the log.

        The key is also erased from all earlier snapshots, which then hold only the models of the other keys.
        """
        deletion = await _decode_body(request, KeyRequest)
        return await _submit_command(request, KeyCommand(normalize_key(deletion.key), None))


def _require_keys(node: Node) -> KeyedView:
    keys = node.require_view().keys
    assert keys is not None
    return keys


def _create_unknown_key_error(key: str) -> RejectedError:
    return RejectedError(f"there is no model for the key {abbreviate_name(key)}; list them with GET /keys", "not_found")


def _list_keys(keys: KeyedView, after: str) -> KeysResponse:
    names = heapq.nsmallest(MAX_LISTED_KEYS + 1, (key for key in keys.statistics if key > after))
    summaries = [KeySummary(key=key, **vars(keys.statistics[key])) for key in names[:MAX_LISTED_KEYS]]
    return KeysResponse(len(keys.statistics), summaries, summaries[-1].key if len(names) > MAX_LISTED_KEYS else None)


def _inspect_key(keys: KeyedView, key: str) -> KeyDetails:
    if key not in keys.statistics:
        raise _create_unknown_key_error(key)
    model = keys.classifier.inspect_key(key)
    return KeyDetails(
        key=key,
        **vars(keys.statistics[key]),
        labels=list(model.labels),
        columns={str(column): kind for column, kind in list(model.kinds.items())[:_MAX_LISTED_COLUMNS]},
        column_problems=serialize_column_problems(model.column_problems[:_MAX_LISTED_COLUMNS]),
        latest_drifts=serialize_drifts(model)[-_MAX_LISTED_DRIFTS:],
    )


def _export_key(keys: KeyedView, key: str) -> bytes:
    model_bytes = keys.export_key(key)
    if model_bytes is None:
        raise _create_unknown_key_error(key)
    aggregates = keys.select_aggregates(key)
    return aggregates.to_bytes(LiquidClassifier.from_bytes(model_bytes)) if aggregates else model_bytes


def _read_key_snapshot(node: Node, key: str, snapshot_id: int) -> bytes:
    snapshot_directory = node.snapshot_directory
    if snapshot_directory is None or node.role != "trainer":
        raise RejectedError(f"this process is a {node.role}: send the request to the active trainer", "conflict")
    if snapshot_id not in snapshot_directory.list_ids():
        raise RejectedError(f"there is no snapshot {snapshot_id}; list them with GET /snapshots", "not_found")
    try:
        manifest = read_snapshot_manifest(snapshot_directory.read_snapshot(snapshot_id))
    except SnapshotError as error:
        raise RejectedError(f"snapshot {snapshot_id} is damaged: {error}", "conflict") from None
    model_bytes = read_saved_key(manifest, snapshot_directory.blobs, key)
    if model_bytes is None:
        raise RejectedError(f"snapshot {snapshot_id} has no model for the key {abbreviate_name(key)}", "not_found")
    return model_bytes


async def _decode_body[T](request: Request, request_type: type[T]) -> T:
    body = await read_body(request)
    try:
        return msgspec.json.decode(body, type=request_type)
    except ValueError as error:
        raise RejectedError(str(error)) from None


async def _submit_command(request: Request, command: KeyCommand) -> CommandResponse:
    context = get_context(request)
    message = encode_key_command(command)
    context.reader.limits.check_size(len(message), "the key's model")
    return CommandResponse(*await context.append_to_log(message))
