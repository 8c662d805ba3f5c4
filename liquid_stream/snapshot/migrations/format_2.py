"""Snapshot format 2 to format 3."""

import numpy as np

from .format_2_keys import RENAMED_KEYS
from .format_2_schema import upgrade_schema
from .records import State, name_fields, zero_fields

_VOTER_SOURCES = ("mixture", "net", "recent shares", "base rates", "whole mixture")
_LEARNER_SOURCES = {
    "detrended": ("detrended",),
    "linear": ("linear",),
    "forest": ("low-threshold trees", "high-threshold trees", "node weights"),
    "means": ("means",),
    "discriminant": ("discriminant",),
}
"""The learners in the order of format 2, each with the names of its score sources."""
_TRAINER_KEYS = ("class_conflicts", "student_selector", "validation_sampler", "feature_relevance")


def upgrade_format_2(state: State) -> None:
    """Store the learners by name and not by position, rename keys, and separate the trainer from the ensemble."""
    if "council" in state["assembly"]:
        _name_learners(state["assembly"]["council"])
    for path, new_keys in RENAMED_KEYS.items():
        for part in _find_parts(state, path.split(".") if path else []):
            values = {new_keys[key]: part.pop(key) for key in new_keys if key in part}
            part.update(values)
    ensemble = state["ensemble"]
    state["trainer"] = {key: ensemble.pop(key) for key in _TRAINER_KEYS if key in ensemble}
    state["drift_log"] = dict(zip(("drift_detected", "drifts", "counts"), state.pop("drift"), strict=True))
    upgrade_schema(state["schema"])
    _add_new_statistics(state)
    _add_presence_counts(state["context_tracker"], state["schema"]["columns"]["presence"])


def _add_presence_counts(tracker: State, presence: State) -> None:
    """Start the profiles' counts of present values at the next row."""
    for profile in tracker["current_profile"], tracker["pre_drift_profile"], *tracker["voter_profiles"]:
        profile.update(present_counts=np.zeros(0), presence_row_count=0.0)
    tracker["counted_presence"] = {
        "moments": zero_fields("value_count zero_count sum sum_of_squares"),
        "row_count": 0.0,
        "present_counts": np.array(presence["records"]["present_count"], float),
        "presence_row_count": float(presence["row_count"]),
    }


def _add_new_statistics(state: State) -> None:
    """Add the ensemble's statistics that format 2 lacked."""
    if priors := state["ensemble"].get("class_priors"):
        novelty = state["ensemble"]["novelty_scorer"]
        baseline = np.array([[novelty.pop(key)] for key in ("row_count", "mean", "variance")], float)
        novelty["baselines"] = name_fields("row_count location variance", baseline)
        n_classes = len(priors["missed_counts"])
        priors["mean_weights"] = np.ones(n_classes)
        voter_states = state["ensemble"]["voter_states"]
        voter_states["recent_mass_gain"] = np.zeros(len(voter_states["guru"]))
        # Format 2 did not record when classes began. One that is absent now stays inactive until it has recurred.
        state["trainer"]["label_shift"] = {
            "first_rows": np.full(n_classes, -1),
            "last_rows": np.full(n_classes, -1),
            "return_row_counts": np.zeros(n_classes, np.int64),
            "has_returned": np.zeros(n_classes, bool),
        }
        run_fields = "run_length", "previous_run_length", "streak_run_count", "streak_row_count"
        state["trainer"]["label_runs"] = {"run_class": -1, **dict.fromkeys(run_fields, 0)}
        state["trainer"]["student_schedule"] = {"grace_rows": 16_384, "is_mixture_active": True, "is_net_active": True}
        learners = state["ensemble"]["stacked_learners"]
        learners["row_count"] = 0
        if linear := learners["learners"].get("linear"):
            linear["state"]["max_spline_features"] = 128
        for learner in learners["learners"].values():
            learner["slot"]["next_trial_row"] = 0
        student_selector = state["trainer"]["student_selector"]
        student_selector["drift_detector"]["mixture_grace_rows"] = 0
        student_selector["rare_class_detector"] = {
            "classes": zero_fields("frequency row_count"),
            "tests": {"miss_rate": np.zeros((0, 2)), "cumulative_sum": np.zeros((0, 2))},
            "centroids": np.zeros((0, 0), np.float32),
            "previous_class": -1,
        }


def _find_parts(value: State | list[State], path: list[str]) -> list[State]:
    """Return the dicts at `path` below `value`. A list on the way stands for all of its items."""
    if isinstance(value, list):
        return [part for item in value for part in _find_parts(item, path)]
    if not path:
        return [value]
    return _find_parts(value[path[0]], path[1:]) if path[0] in value else []


def _name_learners(council: State) -> None:
    slots = council.pop("seats")
    learner_states = council["learners"]
    council["learners"] = {}
    council["sources"] = list(_VOTER_SOURCES)
    for index, (name, learner_state) in enumerate(zip(_LEARNER_SOURCES, learner_states, strict=False)):
        if slots["last"][index] > slots["first"][index]:  # otherwise the settings excluded this learner
            slot = {field: int(slots[field][index]) for field in ("trial", "awake")}
            council["learners"][name] = {"state": learner_state, "slot": slot}
            council["sources"] += _LEARNER_SOURCES[name]
