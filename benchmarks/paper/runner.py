"""Run one experiment."""

import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.paper.plan import BATCH_SIZE, QUICK_MODE_DIVISOR, Experiment, StreamConfig
from liquid_stream.datasets import Context, Scenario
from liquid_stream.evaluation import ordered
from liquid_stream.evaluation.protocols import begin_task


def run_experiment(experiment: Experiment, mnist_directory: Path | None) -> dict[str, Any]:
    """Return the accuracy on each context in per cent, the CPU seconds of training and the pickled size in bytes.

    For a method with `traced_fields`, return those fields of `_record_trace`, and `ends`, instead.
    """
    method = experiment.method
    scenario = _load_scenario(experiment.stream, mnist_directory, experiment.seed, method.raw_pixels)
    model = method.build_model(seed=experiment.seed)
    if method.traced_fields:
        trace = _record_trace(model, scenario)
        return {field: trace[field] for field in (*method.traced_fields, "ends")}
    cpu_seconds = 0.0
    for context in scenario.train:
        if hasattr(model, "prepare_training"):
            learn_context = model.prepare_training(context)
        else:
            learn_context = _prepare_training(model, context)
        start_time = time.process_time()
        learn_context()
        cpu_seconds += time.process_time() - start_time
    accuracies = ordered(model, replace(scenario, task_at_test=method.task_at_test), BATCH_SIZE)
    return {
        "accuracy": [round(100 * accuracy, 2) for accuracy in accuracies],
        "seconds": round(cpu_seconds, 2),
        "bytes": len(pickle.dumps(model)),
    }


@lru_cache(maxsize=1)
def _load_scenario(stream: StreamConfig, mnist_directory: Path | None, seed: int, raw_pixels: bool) -> Scenario:
    scenario = stream.load_scenario(mnist_directory, seed=seed, normalise=not raw_pixels)
    if not stream.quick:
        return scenario
    train_contexts = tuple(context.take_rows(slice(len(context) // QUICK_MODE_DIVISOR)) for context in scenario.train)
    return replace(scenario, train=train_contexts)


def _prepare_training(model: Any, context: Context) -> Callable[[], None]:
    """Build the context's batches, which is not timed, and return a function that learns them."""
    batches = list(context.batches(BATCH_SIZE))

    def learn_context() -> None:
        begin_task(model)
        for X, y in batches:
            model.learn_many(X, y)

    return learn_context


def _record_trace(model: Any, scenario: Scenario) -> dict[str, Any]:
    """Train the model, and return lists with one entry per batch. Accuracies and scores are in per cent.

    `curve` is the accuracy before learning, `students` the voters that learned the batch, `scores` each voter's score,
    and `gurus` the students' mean score. `ends` has one entry per context: the number of batches up to its end.
    """
    trace: dict[str, list[Any]] = {"curve": [], "ends": [], "students": [], "scores": [], "gurus": []}
    for context in scenario.train:
        for X, y in context.batches(BATCH_SIZE):
            students = list(model.students)
            predictions = np.array(model.predict_learn_many(X, y).predictions, object)
            scores = [round(100 * score) for score in np.nan_to_num(model.scores)]
            trace["students"].append(students)
            trace["curve"].append(round(100 * np.mean(predictions == y.to_numpy())))
            trace["scores"].append(scores)
            trace["gurus"].append(round(np.mean([scores[voter] for voter in students])))
        trace["ends"].append(len(trace["curve"]))
    return trace
