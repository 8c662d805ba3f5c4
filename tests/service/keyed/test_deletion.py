"""The snapshots from before the deletion of a key."""

from contextlib import closing

import pytest

from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.state import keyed_state
from liquid_service.state.keyed_models import read_saved_key
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.state.trainer_state import read_snapshot_manifest
from tests.service.harness import corrupt_file
from tests.service.keyed.tenants import LABELS_BY_TENANT, KeyedHarness, generate_batch


class SnapshotHistory(KeyedHarness):
    """Writes snapshots to a state directory. `saved_models` has each one's models, by snapshot id and key."""

    def __init__(self, directory):
        super().__init__(directory, entities="card", windows="1h", keep_snapshots=100)
        self.snapshot_directory = SnapshotDirectory(self.settings)
        self.blob_store = self.snapshot_directory.blobs
        self.open_state(KeyedTrainerState.from_classifier(self.settings, self.state.model.classifier, ""))
        self.saved_models = {}

    def learn_events(self, row_count=20):
        X, y = generate_batch(len(self.saved_models), row_count)
        self.send_records(("events", row | {"card": "c1", "label": label}, 0) for row, label in zip(X, y, strict=True))

    def write_snapshot(self):
        keys = self.get_view().keys
        snapshot_id = len(self.saved_models) + 1
        self.snapshot_directory.write_snapshot(self.state.create_snapshot(snapshot_id))
        self.saved_models[snapshot_id] = {key: keys.export_key(key) for key in keys.statistics}

    def read_models(self, snapshot_id):
        manifest = read_snapshot_manifest(self.snapshot_directory.read_snapshot(snapshot_id))
        models = {key: read_saved_key(manifest, self.snapshot_directory.blobs, key) for key in LABELS_BY_TENANT}
        return {key: data for key, data in models.items() if data}

    def list_stored_models(self):
        """Return the (snapshot id, key) of each of `saved_models` that is still in a file."""
        contents = [path.read_bytes() for path in (self.settings.state_dir / "waiting").iterdir()]
        return {
            (snapshot_id, key)
            for snapshot_id, models in self.saved_models.items()
            for key, data in models.items()
            if any(content.endswith(data) for content in contents)
        }

    def close(self):
        self.snapshot_directory.close()


@pytest.fixture
def history(tmp_path):
    """Two snapshots of three keys, each with rows in its partial step."""
    with closing(SnapshotHistory(tmp_path)) as history:
        for _ in range(2):
            history.learn_events()
            assert history.state.model.partial_step
            history.write_snapshot()
        yield history


def test_deletion_erases_only_the_history_of_its_key(history):
    history.delete_key("bolt")
    history.learn_events()  # starts the key again
    history.write_snapshot()
    snapshots = history.snapshot_directory.prune_snapshots()

    assert [(snapshot.id, snapshot.has_only_models) for snapshot in snapshots] == [(1, True), (2, True), (3, False)]
    assert [snapshot.rows_learned for snapshot in snapshots] == [13, 26, 46]
    expected_keys = {(snapshot_id, key) for snapshot_id in (1, 2, 3) for key in ("acme", "core")} | {(3, "bolt")}
    assert history.list_stored_models() == expected_keys
    for snapshot_id in 1, 2:
        assert history.read_models(snapshot_id) == {
            key: history.saved_models[snapshot_id][key] for key in ("acme", "core")
        }
        state = KeyedTrainerState.from_bytes(history.snapshot_directory.read_snapshot(snapshot_id), history.settings)
        assert {example.features["tenant"] for example in state.model.partial_step} == {"acme", "core"}
        assert state.open_models(history.blob_store)
        assert not state.open_join(history.blob_store)  # a trainer must not resume from it unnoticed

    history.delete_key("core")
    history.write_snapshot()
    history.snapshot_directory.prune_snapshots()
    assert [set(history.read_models(snapshot_id)) for snapshot_id in (1, 3)] == [{"acme"}, {"acme", "bolt"}]


def test_interrupted_erasure_resumes_after_a_restart(history):
    def interrupt_erasure():
        raise KeyboardInterrupt

    history.delete_key("bolt")
    history.write_snapshot()
    with pytest.raises(KeyboardInterrupt):
        history.snapshot_directory.prune_snapshots(on_progress=interrupt_erasure)
    assert ["bolt" in history.read_models(snapshot_id) for snapshot_id in (1, 2)] == [False, True]

    history.close()
    history.snapshot_directory = SnapshotDirectory(history.settings)
    history.restart()
    history.write_snapshot()
    assert len(history.snapshot_directory.prune_snapshots()) == 4
    assert history.list_stored_models() == {
        (snapshot_id, key) for snapshot_id in range(1, 5) for key in ("acme", "core")
    }


def test_snapshot_with_a_damaged_index_is_deleted(history):
    history.delete_key("bolt")
    history.write_snapshot()
    shard_digests = read_snapshot_manifest(history.snapshot_directory.read_snapshot(1))["index"][0]
    corrupt_file(history.settings.state_dir / "waiting" / shard_digests[0])
    assert [snapshot.id for snapshot in history.snapshot_directory.prune_snapshots()] == [2, 3]
    assert (1, "bolt") not in history.list_stored_models()


def test_snapshot_that_precedes_the_recorded_deletions_is_deleted(history, monkeypatch):
    monkeypatch.setattr(keyed_state, "MAX_RECORDED_DELETIONS", 1)
    for key in "bolt", "core":
        history.delete_key(key)
        history.write_snapshot()
    assert [snapshot.id for snapshot in history.snapshot_directory.prune_snapshots()] == [3, 4]
    assert history.list_stored_models() == {(3, "acme"), (4, "acme")}
