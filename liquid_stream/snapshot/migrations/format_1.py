"""Snapshot format 1 to format 2. The constants are those of format 2, and must not follow the model's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .format_1_schema import upgrade_schema
from .records import State, name_fields, pad_rows, zero_fields

_SCALER_STATISTICS = (
    "values centre absolute square far_share tiny_run small_steps zeros present seen_at early early_size early_log last"
)
_CELL_FIELDS = "label owner rows weight unfitted visited lately width constant log_determinant half_norm muted"
_MIN_LOG_PRIOR = np.log(1 / 500)
_PRIOR_MEMORY_ROWS = 500
_STACK_REGULARIZATION = 10.0
_INITIAL_WEIGHTS = (0.3, 0.2, 0.0, 0.0, 0.0, 0.0)
"""Of the mixture, the net, the recent shares, the base rates, the whole mixture and the detrended regression."""
_WHOLE_MIXTURE, _DETRENDED = 4, 5


def upgrade_format_1(state: State) -> None:
    """Name the fields of the packed arrays, and add the parts that format 2 introduced in their initial state."""
    ensemble = state["assembly"]
    voters = ensemble["voters"]
    scaler = voters["scaler"]
    feature_count = len(state["schema"]["features"])
    state["settings"]["columns"] = []
    state["contexts"] = _create_contexts(len(voters["nets"]), ensemble.get("student", 0), voters["rows"])
    voters["schedule"] = {"due_at": voters["refit_at"], "gap": voters["refit_gap"]}
    scaler["statistics"] = name_fields(_SCALER_STATISTICS, pad_rows(scaler["statistics"], feature_count).T)
    scaler["map"] = name_fields("origin gain skip_zero knee", pad_rows(scaler["map"], feature_count).T)
    scaler["anchored"] = scaler["map"]
    scaler["pinned"] = np.zeros(0)
    scaler["levels"] = {"levels": zero_fields("feature centre offset"), "runs": zero_fields("rows mean squares moved")}
    state["schema"] = upgrade_schema(state["schema"], scaler, voters["rows"])
    if "lens" in ensemble:
        _upgrade_territories(ensemble, state["schema"]["features"]["names"])


def _create_contexts(voter_count: int, student: int, row_count: int) -> State:
    profile = {"moments": zero_fields("present zeros sum squares"), "rows": 0.0}
    return {
        "past": [profile] * voter_count,
        "present": profile,
        "before": profile,
        "spans": [[] for _ in range(voter_count)],
        "student": student,
        "since": row_count,
        "open": False,
        "reasons": [],
    }


def _upgrade_territories(ensemble: State, feature_names: list[Any]) -> None:
    ensemble["cells"]["facts"] = name_fields(_CELL_FIELDS, ensemble["cells"]["facts"])
    ensemble["claims"]["evidence"] = name_fields("landed harmed won tested renamed", ensemble["claims"]["evidence"])
    ensemble["novelty"] = name_fields("rows centre variance", ensemble["novelty"]["usual"])
    alarm = ensemble["succession"]["alarm"]
    alarm |= name_fields("runs usual variance excess rows errors", alarm["state"])
    alarm["by_class"] = zero_fields("rows errors")
    ensemble["pca"] = ensemble["lens"] | {"hidden": np.zeros(0, bool)}
    ensemble["poll"] = ensemble["survey"]

    voter_fields = ensemble["standing"].T
    row_counts = voter_fields[0]
    ensemble["standing"] = (
        name_fields("rows territory guru sharpness", voter_fields)
        | zero_fields("leeway shared", len(row_counts))
        | {"sharpness_noise": voter_fields[8]}
    )
    log_priors = ensemble["priors"]
    ensemble["shares"] = {
        "recent": log_priors,
        "counts": np.exp(log_priors.astype(float)) * np.minimum(row_counts, _PRIOR_MEMORY_ROWS)[:, None],
        "known": log_priors >= _MIN_LOG_PRIOR,
        "missed": ensemble["missed"],
    }

    student = ensemble["student"]
    voter_weights = np.zeros((len(row_counts), len(_INITIAL_WEIGHTS)))
    voter_weights[:, :3] = voter_fields[4:7].T
    voter_weights[student, _DETRENDED] = voter_fields[7, student]
    ensemble["blends"] = voter_weights
    ensemble["council"] = _create_council(voter_weights[student], ensemble["reflexes"])

    ensemble["roles"] = np.array([isinstance(name, dict) for name in feature_names], np.int8)  # 1 is a token's role
    ensemble["certainty"] = {"cost": 0.0, "budget": 0.0}
    ensemble["steady"] = {
        "contrasts": zero_fields("first second slope centre gain"),
        "products": np.zeros((65, 65)),
        "rows": 0,
    }
    ensemble["relevance"] = {
        "sums": zero_fields("values sizes squares", (0, 16)),
        "rows": np.zeros(16),
        "noise": zero_fields("hidden centre variance"),
        "seen": 0,
        "student": 0,
    }


def _create_council(student_weights: NDArray[Any], regression: NDArray[Any]) -> State:
    """Of the learners, format 1 had only the detrended regression. `regression` packs its level, weights and biases."""
    is_whole_mixture = np.arange(len(_INITIAL_WEIGHTS)) == _WHOLE_MIXTURE
    detrended = {"level": regression[0, :-1], "weights": regression[1:, :-1], "biases": regression[1:, -1]}
    return {
        "learners": [{name: array.copy() for name, array in detrended.items()}],
        "seats": {
            "first": [_DETRENDED],
            "last": [_DETRENDED + 1],
            "trial": [1024],
            "awake": [True],
            "doubted": [False],
        },
        "within": _create_stack(np.array(_INITIAL_WEIGHTS), student_weights.copy(), ~is_whole_mixture),
        "across": _create_stack(1.0 * is_whole_mixture, 1.0 * is_whole_mixture, is_whole_mixture),
        "met": np.zeros(0, bool),
        "unreviewed": 0,
    }


def _create_stack(initial_weights: NDArray[Any], weights: NDArray[Any], is_enabled: NDArray[Any]) -> State:
    """The slope makes `weights` the optimum of the regularized loss."""
    source_count = len(weights)
    return {
        "start": initial_weights,
        "weights": weights,
        "slope": _STACK_REGULARIZATION * (weights - initial_weights),
        "rows": np.zeros(source_count),
        "curvature": np.zeros((source_count, source_count)),
        "loss": 0.0,
        "active": is_enabled.copy(),
        "heard": is_enabled.copy(),
    }
