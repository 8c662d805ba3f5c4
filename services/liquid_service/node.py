"""One process of a model's deployment: it follows the leader or becomes the leader, and holds the view to serve."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from prometheus_client import CollectorRegistry

from liquid_service.checkpoints.model_factory import (
    apply_decision_settings,
    configure_model,
    create_initial_model,
    create_model,
)
from liquid_service.checkpoints.recovery import load_first_valid_snapshot
from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.errors import FatalError, LeaseLostError, UnavailableError
from liquid_service.log import LeaderLease, MessageLog, Offsets, compute_lag
from liquid_service.log.blob_store import BlobStore
from liquid_service.log.embedded import EmbeddedLog
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.log.read_only import ReadOnlyLog
from liquid_service.messages import MessageReader
from liquid_service.monitoring import Monitor, NodeStatus
from liquid_service.monitoring.key_overview import KeyOverview
from liquid_service.monitoring.node_status import NodeRole
from liquid_service.settings import Settings
from liquid_service.state.aggregate_settings import create_aggregates
from liquid_service.state.replica_blobs import KeyedReplicaBlobStore, ReplicaBlobStore
from liquid_service.state.trainer_state import ServingView, SnapshotInfo, TrainerState, parse_snapshot_metadata
from liquid_service.training.trainer import Trainer, TrainerControls
from liquid_stream import EncoderError, warm_up
from liquid_stream.encoders import ColumnEncoders

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 20


class _BlobsRequiredError(Exception):
    """A replica that reads only snapshots has met one whose window aggregates are in blobs."""


class Node:
    """Owns the log, the state directory and the background threads.

    Other threads may read its attributes without a lock, because each is replaced atomically.

    Attributes
    ----------
    view
        What requests are served from. None until a model is loaded.
    snapshot_info
        The latest snapshot that was saved or loaded.
    follower_state
        The state from which `view` was created, unless this process is the leader.
    fatal_error
        The exception that ended a background thread. Once it is set, the health check fails.
    snapshot_directory
        None on a replica.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._idle_role = _get_idle_role(settings)
        self.role = self._idle_role
        self.view: ServingView | None = None
        self.snapshot_info: SnapshotInfo | None = None
        self.follower_state: TrainerState | None = None
        self.fatal_error: Exception | None = None
        self.snapshot_directory: SnapshotDirectory | None = None
        self.controls = TrainerControls()
        self.stop_event = self.controls.stop_event
        self.monitor = Monitor(CollectorRegistry(), self.get_status)
        self._lease: LeaderLease | None = None
        self._threads: list[threading.Thread] = []
        # Validate the model settings before anything is written to disk.
        create_model(settings.model_copy(update={"encoder": {}}))
        create_aggregates(settings)
        self._blobs: BlobStore | None = None
        with ExitStack() as resources:
            if self.role != "replica":
                self.snapshot_directory = resources.enter_context(closing(SnapshotDirectory(settings)))
                self._blobs = self.snapshot_directory.blobs
                if settings.start_from and not settings.encoder and not self.snapshot_directory.list_ids():
                    create_initial_model(settings)  # validates `start_from`
            elif settings.key_field:
                self._blobs = resources.enter_context(closing(KeyedReplicaBlobStore()))
            self.log = _open_log(settings)
            resources.callback(self.log.close)
            resources.callback(self.monitor.stop)
            self._resources = resources.pop_all()

    def start(self) -> None:
        self.monitor.start()
        self.start_thread("trainer", self._run_loop)

    def start_thread(self, name: str, target: Callable[[], None]) -> None:
        """Run `target` on a thread, and store any exception in `fatal_error`. A `FatalError` also stops the node."""

        def run_target() -> None:
            try:
                target()
            except FatalError as error:
                self.fatal_error = error
                self.stop_event.set()
            except Exception as error:
                logger.exception("The %s thread failed; restart the service", name)
                self.fatal_error = error

        thread = threading.Thread(target=run_target, name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def close(self) -> None:
        self.stop_event.set()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._resources.close()

    def publish_view(self, view: ServingView) -> None:
        self.view = view
        self.role = "trainer"
        self.follower_state = None

    def publish_snapshot_info(self, snapshot: SnapshotInfo) -> None:
        self.snapshot_info = snapshot

    def require_view(self) -> ServingView:
        """Return `view`, or raise `UnavailableError` if there is none yet."""
        if self.view is None:
            raise UnavailableError("no model is loaded yet: the service is starting, or waiting for Kafka or a trainer")
        return self.view

    def get_lag(self) -> Offsets:
        """Count the records of each partition that `view` does not include. Empty unless this is the leader."""
        lease = self._lease
        view = self.view
        if lease is None or view is None:
            return {}
        return compute_lag(view.offsets, lease.end_offsets)

    def get_status(self) -> NodeStatus:
        view = self.view
        snapshot_info = self.snapshot_info
        return NodeStatus(
            role=self.role,
            model=view.model if view else None,
            key_rows_learned=view.keys.rows_learned if view and view.keys else None,
            get_key_overview=partial(self._create_key_overview, view),
            model_version=view.version if view else 0,
            lag=self.get_lag(),
            snapshot_time=snapshot_info.time if snapshot_info else None,
            staleness_seconds=self.log.staleness_seconds,
            join_counts=view.counts if view else Counter(),
            label_health=view.label_health if view else None,
            is_log_available=self.log.is_available,
            error_message=self._describe_problem(),
        )

    def _create_key_overview(self, view: ServingView | None) -> KeyOverview | None:
        if view is None or view.keys is None:
            return None
        return KeyOverview.from_statistics(view.keys.statistics, self.settings.max_keys, self.settings.shared_model)

    def _describe_problem(self) -> str | None:
        if self.fatal_error:
            return "A thread has failed, so this process no longer learns. See the service's log, and restart it."
        if self.role == "trainer" and self.monitor.snapshot_error:
            return f"Snapshots cannot be written: {self.monitor.snapshot_error}"
        if pause_reason := self.controls.pause_reason:
            return f"Learning is paused: {pause_reason}"
        return None

    def _run_loop(self) -> None:
        logger.info("Loading the kernels")
        warm_up()
        try:
            # This reference keeps the encoders in memory, so that they are loaded only once.
            self._encoders = ColumnEncoders(self.settings.encoder, self.settings.device)
        except EncoderError as error:
            raise FatalError(str(error)) from None
        last_error_message = None
        while not self.stop_event.is_set():
            try:
                lease = self.log.follow_leader(self._serve_snapshot, self.stop_event, self._blobs)
                if lease is not None:
                    last_error_message = None
                    self._run_as_leader(lease)
            except _BlobsRequiredError:
                self._blobs = ReplicaBlobStore()
            except (LeaseLostError, OSError) as error:
                if str(error) != last_error_message:
                    logger.warning("%s: %s", "Standing by" if isinstance(error, LeaseLostError) else "Waiting", error)
                last_error_message = str(error)
                if self.view is None:
                    self._serve_local_snapshot()
                self.stop_event.wait(random.uniform(0.3, 1))  # jitter keeps trainers from fencing each other forever

    def _run_as_leader(self, lease: LeaderLease) -> None:
        assert self.snapshot_directory is not None
        self._lease = lease
        is_clean_exit = False
        try:
            Trainer(self.settings, self.snapshot_directory, lease, self.monitor, self, self.controls).run()
            is_clean_exit = True
        finally:
            self._lease = None
            if not is_clean_exit:
                self.role = self._idle_role
            lease.release_lease(resign=is_clean_exit and self.stop_event.is_set())

    def _load_snapshot(self, snapshots: Iterable[bytes]) -> tuple[TrainerState, bytes] | None:
        """Serve the first valid snapshot as a follower. Return its state and bytes, or None if none is valid."""
        loaded = load_first_valid_snapshot(snapshots, self.settings, self.monitor)
        if loaded is None:
            return None
        state, _ = loaded
        if self._blobs is None and state.saved_aggregates and state.saved_aggregates.segments:
            raise _BlobsRequiredError
        apply_decision_settings(state.model.classifier, self.settings)
        if self.snapshot_directory:  # a standby reports incompatible settings now, and not at failover
            configure_model(state.model, self.settings)
        try:
            state.open_for_serving(self._blobs or ReplicaBlobStore(), self.follower_state)
        except UnavailableError as error:
            logger.info("A snapshot is not served until all of its models and aggregates can be read: %s", error)
            return None
        self.snapshot_info = state.snapshot_info
        self.monitor.load_history_as_follower(state.history)
        self.view = state.create_view()
        self.follower_state = state
        return loaded

    def _serve_local_snapshot(self) -> None:
        """Serve the newest snapshot on disk, which may be stale, while the broker is unavailable."""
        if self.snapshot_directory:
            self._load_snapshot(self.snapshot_directory.iter_newest_first())

    def _serve_snapshot(self, snapshots: Sequence[bytes]) -> bool:
        """Serve the newest valid one of the leader's `snapshots`, and return whether that is the newest of all."""
        loaded = self._load_snapshot(snapshots)
        if loaded is None:
            return False
        state, data = loaded
        if self.snapshot_directory and state.snapshot_info:
            self.role = "standby"
            try:
                self.snapshot_directory.write_snapshot(parse_snapshot_metadata(data))
                self.snapshot_directory.prune_snapshots()
            except OSError as error:
                logger.error("Cannot save a local copy of snapshot %d: %s", state.snapshot_info.id, error)
        elif isinstance(self._blobs, KeyedReplicaBlobStore):
            self._blobs.delete_unused(parse_snapshot_metadata(data).blob_digests)
        return data is snapshots[0]


def _get_idle_role(settings: Settings) -> NodeRole:
    """Return the role that a process has while it holds no lease."""
    if settings.role == "replica" or settings.models_from:
        return "replica"
    return "standby" if settings.kafka else "trainer"


def _open_log(settings: Settings) -> MessageLog:
    if settings.models_from:
        return ReadOnlyLog()
    if settings.kafka:
        return KafkaLog(settings, MessageReader(settings).is_service_topic)
    return EmbeddedLog(settings.state_dir / "log.sqlite", settings.model_name)
