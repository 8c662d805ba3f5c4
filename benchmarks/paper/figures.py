"""Figures 2 to 6 of the paper."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.paper import plan
from benchmarks.paper.plan import ROTATED_MNIST, SPLIT_MNIST, MethodConfig, StreamConfig
from benchmarks.paper.results import ResultStore

STREAM_TITLES = {SPLIT_MNIST: "Split MNIST", ROTATED_MNIST: "Rotated MNIST"}

type MethodGroups = Mapping[str, list[MethodConfig]]
"""The methods whose runs are pooled in each bar, by the bar's label."""


def write_figures(results: ResultStore, output_directory: Path) -> None:
    plot_functions = {
        "activity.png": plot_voter_activity,
        "curves.png": plot_learning_curves,
        "gurus.png": plot_accuracy_by_guru_count,
        "metrics.png": plot_accuracy_by_metric,
        "delegations.png": plot_accuracy_by_delegation,
    }
    for file_name, plot in plot_functions.items():
        plot(results).savefig(output_directory / file_name, dpi=90)


def plot_voter_activity(results: ResultStore) -> Figure:
    """Plot Figure 2: each voter's score, and the batches in which it is a student."""
    run = results.runs[plan.Experiment(SPLIT_MNIST, plan.get_activity_method(SPLIT_MNIST), 0).name]
    scores = np.array(run["scores"]).T
    figure = Figure(figsize=(10, 5), layout="constrained")
    figure.suptitle("k-BAT with k = 1 on Split MNIST: each voter's score, shaded red while it learns")
    figure.supylabel("Accuracy, %", fontsize="medium")
    for voter, axes in enumerate(figure.subplots(len(scores), sharex=True)):
        shading = [100 if voter in students else 0 for students in run["students"]]
        axes.fill_between(range(len(shading)), shading, step="mid", color="tab:red", alpha=0.3, linewidth=0)
        axes.plot(scores[voter], color="black", linewidth=0.8)
        axes.set(ylabel=f"Voter {voter}")
        _draw_context_boundaries(axes, run["ends"])
    axes.set(xlabel="Batch")
    return figure


def plot_learning_curves(results: ResultStore) -> Figure:
    """Plot Figure 3: how quickly each method learns a new context."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, method in plan.get_curve_methods(SPLIT_MNIST).items():
        axes.plot(results.get_values(SPLIT_MNIST, method, *method.traced_fields).mean(axis=0), label=name, linewidth=1)
    _draw_context_boundaries(axes, results.get_values(SPLIT_MNIST, method, "ends")[0])
    axes.set(title="Split MNIST: accuracy on each batch before learning it", xlabel="Batch", ylabel="Accuracy, %")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


def plot_accuracy_by_guru_count(results: ResultStore) -> Figure:
    """Plot Figure 4: accuracy by k, pooled over all metrics."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    subplots = [(SPLIT_MNIST, 8), (SPLIT_MNIST, 30), (ROTATED_MNIST, 8)]
    for axes, (stream, voter_count) in zip(figure.subplots(1, 3, sharey=True), subplots, strict=True):
        grid = plan.get_grid_methods(stream, voter_count)
        groups = {f"k={k}": [grid[k, metric] for metric in plan.METRICS] for k in plan.GURU_COUNTS[voter_count]}
        _draw_bars(axes, results, stream, groups)
        axes.set(title=f"{STREAM_TITLES[stream]}, {voter_count} voters")
    return figure


def plot_accuracy_by_metric(results: ResultStore) -> Figure:
    """Plot Figure 5: accuracy by metric, pooled over all k."""
    groups_by_stream = {}
    for stream in STREAM_TITLES:
        grid = plan.get_grid_methods(stream)
        groups_by_stream[stream] = {metric: [grid[k, metric] for k in plan.GURU_COUNTS[8]] for metric in plan.METRICS}
    return _plot_bars_per_stream(results, groups_by_stream)


def plot_accuracy_by_delegation(results: ResultStore) -> Figure:
    """Plot Figure 6: accuracy by delegation function."""
    groups_by_stream = {
        stream: {name: [method] for name, method in plan.get_delegation_methods(stream).items()}
        for stream in STREAM_TITLES
    }
    return _plot_bars_per_stream(results, groups_by_stream)


def _plot_bars_per_stream(results: ResultStore, groups_by_stream: Mapping[StreamConfig, MethodGroups]) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (stream, groups) in zip(figure.subplots(1, 2, sharey=True), groups_by_stream.items(), strict=True):
        _draw_bars(axes, results, stream, groups)
        axes.set(title=STREAM_TITLES[stream])
    return figure


def _draw_bars(axes: Axes, results: ResultStore, stream: StreamConfig, groups: MethodGroups) -> None:
    """Draw one bar per group, with the mean and standard deviation of the accuracies of its runs."""
    group_accuracies = [
        np.concatenate([results.get_values(stream, method).mean(axis=1) for method in methods])
        for methods in groups.values()
    ]
    labels = [label.replace("_", "\n") for label in groups]
    means = [accuracies.mean() for accuracies in group_accuracies]
    deviations = [accuracies.std() for accuracies in group_accuracies]
    bars = axes.bar(labels, means, yerr=deviations, capsize=3, color="lightsteelblue")
    axes.bar_label(bars, fmt="%.1f", label_type="center")
    axes.set(ylim=(0, 100), ylabel="Test accuracy, %")
    axes.label_outer()


def _draw_context_boundaries(axes: Axes, context_ends: Iterable[int]) -> None:
    *boundaries, batch_count = context_ends
    for boundary in boundaries:
        axes.axvline(boundary - 0.5, color="tab:green", linestyle="--", linewidth=1)
    axes.set(xlim=(0, batch_count), ylim=(-3, 103))
