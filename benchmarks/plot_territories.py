"""Plot the territories of a model that is trained on a stream of two features.

python -m benchmarks.plot_territories docs/territories.png
"""

import sys
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from liquid_stream import LiquidClassifier
from liquid_stream.learners.mixture import gaussians

ROWS_PER_CONTEXT = 2000
CLASS_COLOURS = {"a": "#2563eb", "b": "#f59e0b", "c": "#059669", "d": "#db2777"}
CONTEXTS = (
    ("1. Voter 0 learns a and b", -3, "ab"),
    ("2. New classes elsewhere: voter 1", 3, "cd"),
    ("3. a and b swap: voter 0 delegates", -3, "ba"),
    ("4. They swap back: voter 0 is recalled", -3, "ab"),
)
"""The title, the x coordinate of the centre, and the labels of the inner disc and the outer ring."""


def plot_components(axes: Axes, model: LiquidClassifier) -> None:
    """Draw each mixture component as an ellipse in the input space, and name the expert at each context's centre."""
    predictor: Any = model._model.ensemble
    mixture = predictor.mixture
    transforms = predictor.voters.scaler.transforms[:2]
    gain = transforms["gain"]
    means = (mixture.moments[: mixture.component_count, :2] + predictor.pca.input_mean) / gain + transforms["origin"]
    for component, moments, mean in zip(mixture.active_components, mixture.moments, means, strict=False):
        covariance = gaussians.compute_covariance(moments, 2) / np.outer(gain, gain)
        variances, directions = np.linalg.eigh(covariance)
        width, height = 3.5 * np.sqrt(variances.clip(0))
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        style: dict[str, Any]
        if component["is_suppressed"]:
            style = {"fill": False, "color": "grey", "linestyle": ":", "lw": 0.6}
        else:
            style = {"color": CLASS_COLOURS[str(model.labels[component["class_index"]])], "alpha": 0.45}
        axes.add_patch(Ellipse(mean, width, height, angle=angle, **style))
    for centre_x in {centre_x for _, centre_x, _ in CONTEXTS}:
        verdict = model.explain_many([{"x": centre_x, "y": 0}])
        if verdict.novelty[0] < 0.5:
            axes.text(centre_x, -3.3, f"voter {verdict.experts[0].argmax()} answers", ha="center")
    axes.set(xlim=(-6, 6), ylim=(-3.8, 3), aspect="equal", xticks=[], yticks=[])


def plot_territories(output_path: str) -> None:
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    figure, axes_grid = plt.subplots(2, 2, figsize=(9, 5.9), layout="constrained")
    for axes, (title, centre_x, labels) in zip(axes_grid.flat, CONTEXTS, strict=True):
        ring_indices = rng.integers(2, size=ROWS_PER_CONTEXT)
        radii = 0.5 + 1.5 * ring_indices + rng.normal(0, 0.2, ROWS_PER_CONTEXT)
        points = radii * np.exp(2j * np.pi * rng.random(ROWS_PER_CONTEXT)) + centre_x
        model.learn_many(pd.DataFrame({"x": points.real, "y": points.imag}), [labels[i] for i in ring_indices])
        plot_components(axes, model)
        axes.set_title(title, loc="left")
    handles = [Ellipse((0, 0), 1, 1, color=colour, alpha=0.6) for colour in CLASS_COLOURS.values()]
    figure.legend(handles, CLASS_COLOURS, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(output_path, dpi=110)
    print(model.drifts)


if __name__ == "__main__":
    plot_territories(sys.argv[1])
