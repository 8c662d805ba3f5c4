"""Retained accuracy of the default model on MNIST scenarios, with only the seed set.

python -m benchmarks.accuracy --mnist DIR [--seeds N] [--only images cnn]
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.snapshot_size import measure_megabytes
from liquid_stream import LiquidClassifier, SingleLearner
from liquid_stream.datasets import Scenario, blurred, rotated_mnist, split_mnist
from liquid_stream.evaluation import retained, train


def get_scenario_factories(mnist: Path) -> dict[str, tuple[Callable[[int], Scenario], int]]:
    """Map each case's name to a function that builds its scenario from a seed, and to its batch size."""

    def load_split(seed: int, classes_per_context: int = 2) -> Scenario:
        return split_mnist(mnist, seed=seed, classes_per_context=classes_per_context, shuffle_classes=True)

    return {
        "Split": (load_split, 128),
        "Split, contexts 10 times as long": (lambda seed: load_split(seed).prolonged(10, seed), 128),
        "Split, blurred boundaries": (lambda seed: blurred(load_split(seed), seed=seed), 128),
        "Split, one class at a time": (lambda seed: load_split(seed, 1), 128),
        "Split, batches of 1": (load_split, 1),
        "Split, batches of 100,000": (load_split, 100_000),
        "No drift": (lambda seed: load_split(seed, 10), 128),
        "Rotated": (lambda seed: rotated_mnist(mnist, seed=seed), 128),
        "Rotated, 20 contexts": (lambda seed: rotated_mnist(mnist, seed=seed, contexts=20, rows=15_000), 128),
    }


def benchmark_images(args: argparse.Namespace) -> None:
    print("| Case | Accuracy | Calibration error | MB |")
    for name, (create_scenario, batch_size) in get_scenario_factories(args.mnist).items():
        measurements = []
        for seed in range(args.seeds):
            scenario = create_scenario(seed)
            model = train(LiquidClassifier(seed=seed), scenario, batch_size)
            score = retained(model, scenario)
            measurements.append([100 * score.accuracy, score.calibration_error, measure_megabytes(model)])
        accuracy, calibration_error, megabytes = np.mean(measurements, axis=0)
        print(f"| {name} | {accuracy:.1f} | {calibration_error:.3f} | {megabytes:.1f} |", flush=True)


def benchmark_cnn(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
    )
    scenario = rotated_mnist(args.mnist)
    for name, mechanism in {"Territories": None, "one CNN": SingleLearner()}.items():
        model = train(LiquidClassifier(mechanism, module=module, seed=0), scenario)
        print(f"{name}: {retained(model, scenario).accuracy:.2%}", flush=True)


CASES = {"images": benchmark_images, "cnn": benchmark_cnn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mnist", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    for case in args.only:
        CASES[case](args)


if __name__ == "__main__":
    main()
