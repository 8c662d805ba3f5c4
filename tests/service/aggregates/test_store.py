"""Incremental snapshots of the window aggregates."""

import numpy as np
import pandas as pd
import pytest

from liquid_service.errors import UnavailableError
from liquid_service.log.blob_store import BlobStore
from liquid_service.state import aggregate_store
from liquid_service.state.aggregate_store import AggregateStore
from liquid_stream import WindowAggregates

ENTITY_COUNT = 2000
SEGMENT_RECORDS = 100


@pytest.fixture
def store(monkeypatch):
    aggregates = WindowAggregates("card", "time", max_entities=ENTITY_COUNT)
    aggregates.add_events(pd.DataFrame({"card": range(ENTITY_COUNT), "time": 0, "amount": 1}))
    monkeypatch.setattr(aggregate_store, "SEGMENT_BYTES", SEGMENT_RECORDS * aggregates.table.record_bytes)
    return AggregateStore(aggregates)


def test_snapshots_write_only_changes_and_restore_everything(store, tmp_path):
    rng = np.random.default_rng(0)
    blobs = BlobStore(tmp_path)
    saved = store.export_state(blobs)
    follower = AggregateStore.load_for_serving(saved, blobs)
    for step in range(1, 59):
        # Most events are of a few cards. New cards evict others, and a new number and class widen the records.
        cards = np.concatenate([rng.integers(300, size=120), rng.integers(10**6, size=5)])
        events = pd.DataFrame({"card": cards, "time": step, "amount": 2, "fee": 1 if step > 50 else np.nan})
        store.aggregates.learn_many(events, rng.random(len(cards)) < (step > 40) / 10)
        previous_segments = set(saved.segments)
        saved = store.export_state(blobs)
        assert sum(segment.record_count for segment in set(saved.segments) - previous_segments) <= 6 * SEGMENT_RECORDS
        assert sum(segment.record_count for segment in saved.segments) <= 3 * ENTITY_COUNT
        blobs.delete_unused(set())
        assert len(list(tmp_path.iterdir())) == len(saved.segments)
        if step % 7 < 3:  # the follower misses the other snapshots
            assert AggregateStore.load_for_serving(saved, blobs, follower) is follower
            assert follower.aggregates.to_bytes() == store.aggregates.to_bytes()
    assert saved.segments[0].version > ENTITY_COUNT // SEGMENT_RECORDS
    restored, is_complete = AggregateStore.load_for_training(saved, blobs)
    assert is_complete
    probe = pd.DataFrame({"card": range(3 * ENTITY_COUNT), "time": 100, "amount": 1})
    pd.testing.assert_frame_equal(follower.aggregates.get_features(probe), store.aggregates.get_features(probe))
    assert restored.export_state(blobs).segments == saved.segments
    assert AggregateStore.load_for_serving(restored.export_state(blobs), blobs, follower) is not follower
    pd.testing.assert_frame_equal(restored.aggregates.add_events(probe), store.aggregates.add_events(probe))


def test_missing_segment_loses_only_its_entities(store, tmp_path):
    blobs = BlobStore(tmp_path)
    saved = store.export_state(blobs)
    (tmp_path / saved.segments[3].digest).unlink()
    with pytest.raises(UnavailableError):
        AggregateStore.load_for_serving(saved, blobs)
    restored, is_complete = AggregateStore.load_for_training(saved, blobs)
    features = restored.aggregates.get_features(pd.DataFrame({"card": range(ENTITY_COUNT), "time": 0}))
    assert not is_complete
    assert features["count by card, 1d"].sum() == ENTITY_COUNT - SEGMENT_RECORDS
