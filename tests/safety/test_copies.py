"""Every copy is one consistent model that is independent of the original."""

import copy
import pickle

import pytest

from liquid_stream import KBAT, Limits, LiquidClassifier
from tests.safety.models import MODEL_FACTORIES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

X, y = generate_blobs(range(2), 320)
COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "clone": lambda model: model.clone(include_attributes=True),
    "clone_with_same_params": lambda model: model.clone(model._get_params(), include_attributes=True),
}


def learn_rows(model, X, y):
    for row, label in zip(X.to_dict("records"), y, strict=True):
        model.learn_one(row, label)
    return model


@pytest.mark.parametrize("model_name", ["default", "student_expert", "icarl"])
@pytest.mark.parametrize("copier_name", COPIERS)
def test_copy_learns_like_the_original_and_independently(model_name, copier_name):
    model = train_in_batches(MODEL_FACTORIES[model_name](), X, y)
    original_bytes = pickle.dumps(model)
    duplicate = learn_rows(COPIERS[copier_name](model), X, 1 - y)
    assert pickle.dumps(model) == original_bytes
    assert duplicate.predict_proba_many(X).equals(learn_rows(model, X, 1 - y).predict_proba_many(X))
    assert [duplicate.predict_one(row) for row in X.to_dict("records")] == duplicate.predict_many(X).tolist()
    if model_name == "default":
        assert compute_accuracy(LiquidClassifier.from_bytes(duplicate.to_bytes()), X, 1 - y) > 0.95


@pytest.mark.parametrize("method", ["clone", "mutate"])
def test_new_params_apply_to_the_model_and_its_snapshot(method):
    params = {"learning_rate": 0.01, "rows_per_step": 2, "limits": Limits(classes=5), "columns": {"x0": "ignore"}}
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    if method == "clone":
        model = model.clone(params, include_attributes=True)
    else:
        model.mutate(params)
    restored = LiquidClassifier.from_bytes(model.to_bytes())
    assert (restored.learning_rate, restored.limits.classes, restored.kinds["x0"]) == (0.01, 5, "ignored")
    assert learn_rows(model, X, y).predict_proba_many(X).equals(learn_rows(restored, X, y).predict_proba_many(X))
    assert model.to_bytes() == restored.to_bytes()
    assert compute_accuracy(model, X, y) > 0.95


@pytest.mark.parametrize("params", [{"n_voters": 3}, {"hidden": (4,)}, {"mechanism": KBAT()}, {"learning_rate": -1}])
def test_params_incompatible_with_a_trained_model_are_rejected(params):
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    expected = model.to_bytes()
    with pytest.raises(ValueError, match=min(params)):
        model.clone(params, include_attributes=True)
    with pytest.raises(ValueError, match=min(params)):
        model.mutate({"threshold": 0.1} | params)
    assert model.to_bytes() == expected


def test_copy_of_a_frozen_model_shares_its_state_but_not_its_threshold():
    frozen = train_in_batches(LiquidClassifier(seed=0), X, y).frozen()
    duplicate = copy.copy(frozen)
    duplicate.threshold = 0
    assert duplicate._model.ensemble is frozen._model.ensemble
    assert set(duplicate.predict_many(X)) == {1}
    assert compute_accuracy(frozen, X, y) > 0.95
