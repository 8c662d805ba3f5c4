"""A model in snapshot format 2 reads its columns as the release that wrote it did."""

import json
import zipfile
from pathlib import Path

import numpy as np

from liquid_stream import LiquidClassifier
from tests.streams import train_in_batches

FIXTURE_PATH = Path(__file__).parents[1] / "snapshots" / "ambiguous-columns-2.zip"


def test_format_2_keeps_the_readings_of_ambiguous_columns():
    """Release e5cac23 wrote the model, with rows whose values a new model reads differently, and its predictions."""
    with zipfile.ZipFile(FIXTURE_PATH) as archive:
        data = archive.read("model.liquid")
        expected = json.loads(archive.read("expected.json"))
    assert data.startswith(b"LIQUID\0\2")
    X = expected["X"]
    model = LiquidClassifier.from_bytes(data)
    for loaded in model, LiquidClassifier.from_bytes(model.to_bytes()):
        np.testing.assert_allclose(loaded.predict_proba_many(X), expected["probabilities"], atol=1e-4)
        single_row_probabilities = [list(loaded.predict_proba_one(row).values()) for row in X]
        np.testing.assert_allclose(single_row_probabilities, expected["probabilities"], atol=1e-4)

    train_in_batches(model, X, expected["y"])
    assert (model.kinds, model.secondary_kinds) == (expected["kinds"], {})
    new_model = train_in_batches(model.clone(), X, expected["y"])
    assert new_model.secondary_kinds == {"cents": "number", "tenant_id": "category"}
    assert [new_model.kinds[name] for name in ("details", "items", "review")] == ["object", "object", "text"]
