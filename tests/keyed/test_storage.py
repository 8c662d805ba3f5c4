import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from liquid_stream import KeyedClassifier, LiquidClassifier, SnapshotError
from liquid_stream.keyed import DirectoryBlobStore, list_blob_digests
from liquid_stream.keyed.blobs import MAX_BLOB_BYTES, BlobReference, write_chunks
from liquid_stream.keyed.key_model import KeyModel
from tests.keyed.streams import create_keyed, export_keys, generate_tenants
from tests.streams import compute_accuracy, train_in_batches

TENANTS = {"a": "xyz", "A": "yzx", "../b": "pqr"}
X, y = generate_tenants(TENANTS, 96)
parametrize_sharing = pytest.mark.parametrize("shared", [False, True], ids=["isolated", "shared"])


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


def learn_row(model, key):
    model.learn_many(X[:1].assign(tenant=key), ["new"])


def record_calls(monkeypatch, method_name):
    """Return a list to which each later call of this method of `KeyModel` appends its instance."""
    instances = []
    method = getattr(KeyModel, method_name)

    def call_and_record(self):
        instances.append(self)
        return method(self)

    monkeypatch.setattr(KeyModel, method_name, call_and_record)
    return instances


@parametrize_sharing
def test_spilling_does_not_change_the_state_and_leaves_no_files(shared, tmp_path):
    model = train_in_batches(create_keyed(shared=shared, max_memory_bytes=0, spill_directory=tmp_path), X, y, 48)
    expected_model = train_in_batches(create_keyed(shared=shared), X, y, 48)
    assert model.predict_proba_many(X).equals(expected_model.predict_proba_many(X))
    assert export_keys(model) == export_keys(expected_model)
    assert model.resident_key_count == 0
    assert len(list_files(tmp_path)) == 3
    model.delete_key("../b")
    assert len(list_files(tmp_path)) == 2
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_least_recently_used_key_is_spilled(tmp_path):
    probe_model = create_keyed()
    learn_row(probe_model, "a")
    model = create_keyed(max_memory_bytes=int(2.5 * probe_model.resident_bytes), spill_directory=tmp_path)
    model.learn_many(X.iloc[[0, 0]].assign(tenant=["a", "b"]), ["first", "second"])
    model.predict_many(X[:1].assign(tenant="a"))
    learn_row(model, "c")
    assert [path.read_bytes() for path in list_files(tmp_path)] == [model.export_key("b")]


def test_batch_loads_each_spilled_key_once(monkeypatch):
    model = create_keyed(max_memory_bytes=0)
    model.learn_many(X, y)
    load_model = mock.Mock(wraps=KeyModel.from_bytes)
    monkeypatch.setattr(KeyModel, "from_bytes", load_model)
    model.predict_learn_by_key(X, y)
    assert load_model.call_count == len(TENANTS)


def test_estimated_memory_is_close_to_the_allocated_memory():
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant")
    model.learn_many(X.assign(tenant="first"), y)
    previous_bytes = model.resident_bytes
    tracemalloc.start()
    try:
        model.learn_many(X.assign(tenant="second"), y)
        gc.collect()
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert model.resident_bytes - previous_bytes == pytest.approx(allocated_bytes, rel=0.3)


def test_unwritable_spill_directory_refuses_later_batches_and_loses_nothing(tmp_path):
    blocking_file = tmp_path / "spill"
    blocking_file.touch()
    model = create_keyed(max_memory_bytes=0, spill_directory=blocking_file)
    model.learn_many(X[:48], y[:48])
    with pytest.raises(FileExistsError):
        model.learn_many(X[48:], y[48:])
    assert compute_accuracy(model, X, y) > 0.9
    blocking_file.unlink()
    model.learn_many(X[48:], y[48:])
    assert export_keys(model) == export_keys(train_in_batches(create_keyed(), X, y, 48))


@parametrize_sharing
def test_loaded_model_continues_identically_without_its_directory(shared, tmp_path):
    model = create_keyed(shared=shared)
    model.learn_many(X[:48], y[:48])
    model.save(tmp_path / "model")
    loaded_model = KeyedClassifier.load(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / "moved")
    assert loaded_model.statistics == model.statistics
    for duplicate in model, loaded_model:
        duplicate.learn_many(X[48:], y[48:])
        learn_row(duplicate, "another")
    store = DirectoryBlobStore(tmp_path / "store")
    assert loaded_model.write_manifest(store) == model.write_manifest(store)


def test_save_writes_only_changed_keys_and_removes_deleted_ones(tmp_path, monkeypatch):
    model = train_in_batches(create_keyed(), X, y)
    model.save(tmp_path)
    previous_files = list_files(tmp_path)
    deleted_state = model.export_key("A")
    serialized_models = record_calls(monkeypatch, "to_bytes")
    learn_row(model, "a")
    model.delete_key("A")
    model.save(tmp_path)
    assert len(serialized_models) == 1
    assert len(list_files(tmp_path) - previous_files) == 2  # the key and its shard of the index
    assert all(path.read_bytes() != deleted_state for path in list_files(tmp_path))
    assert export_keys(KeyedClassifier.load(tmp_path)) == export_keys(model)


@pytest.mark.parametrize("damage", ["damaged", "missing"])
def test_damaged_or_missing_blob_is_refused(damage, tmp_path):
    model = train_in_batches(create_keyed(), X, y)
    model.save(tmp_path)
    (path,) = [path for path in list_files(tmp_path) if path.read_bytes() == model.export_key("a")]
    path.unlink()
    if damage == "damaged":
        path.write_bytes(b"other content")
    with pytest.raises(SnapshotError, match=damage):
        KeyedClassifier.load(tmp_path)


def test_long_state_is_split_into_blobs_below_the_size_limit(tmp_path):
    store = DirectoryBlobStore(tmp_path)
    data = np.random.default_rng(0).bytes(2 * MAX_BLOB_BYTES + 1)
    assert BlobReference(store, write_chunks(store, data)).read_bytes() == data
    assert sorted(path.stat().st_size for path in list_files(tmp_path)) == [1, MAX_BLOB_BYTES, MAX_BLOB_BYTES]


@parametrize_sharing
def test_restore_manifest_rolls_back_and_keeps_unchanged_keys_in_memory(shared, tmp_path):
    store = DirectoryBlobStore(tmp_path)
    model = train_in_batches(create_keyed(shared=shared), X, y)
    expected = model.predict_proba_many(X)
    manifest = json.loads(json.dumps(model.write_manifest(store)))
    assert list_blob_digests(manifest, store) == {path.name for path in list_files(tmp_path)}
    learn_row(model, "a")
    learn_row(model, "another")
    model.restore_manifest(manifest, store)
    assert (model.key_count, model.resident_key_count) == (3, 2)
    assert model.frozen().predict_proba_many(X).equals(expected)
    assert model.write_manifest(store) == manifest
    with pytest.raises(SnapshotError, match="shared="):
        create_keyed(shared=not shared).restore_manifest(manifest, store)
    with pytest.raises(SnapshotError, match="version 2"):
        KeyedClassifier.from_manifest(manifest | {"version": 2}, store)


def test_one_key_can_be_rolled_back_and_deleted():
    model = train_in_batches(create_keyed(), X, y)
    states = export_keys(model)
    learn_row(model, "a")
    with pytest.raises(SnapshotError):
        model.import_key("a", states["a"][:-1])
    assert "new" in model.inspect_key("a").labels
    model.import_key("a", states["a"])
    assert export_keys(model) == states
    model.delete_key("a")
    assert model.predict_proba_one({"tenant": "a"}) == {}
    with pytest.raises(KeyError, match="no model for the key 'a'"):
        model.export_key("a")


@pytest.mark.parametrize(("shared", "max_memory_bytes"), [(False, 0), (True, 2**30)])
def test_frozen_view_is_unaffected_by_later_changes(shared, max_memory_bytes):
    model = train_in_batches(create_keyed(shared=shared, max_memory_bytes=max_memory_bytes), X, y, 48)
    expected = model.predict_proba_many(X)
    view = model.frozen()
    learn_row(model, "a")
    model.delete_key("A")
    with ThreadPoolExecutor(2) as executor:
        assert all(result.equals(expected) for result in executor.map(view.predict_proba_many, [X, X]))
    assert set(view.inspect_key("a").labels) == set("xyz")
    assert "new" in model.frozen().inspect_key("a").labels
    with pytest.raises(TypeError, match="frozen"):
        learn_row(view, "a")


def test_frozen_view_copies_only_changed_keys(monkeypatch):
    model = train_in_batches(create_keyed(), X, y)
    model.frozen()
    copied_models = record_calls(monkeypatch, "create_frozen_copy")
    model.predict_many(X)
    learn_row(model, "a")
    model.frozen()
    assert len(copied_models) == 1
