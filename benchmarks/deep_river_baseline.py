"""Time deep-river, which pins an older River and so runs in a separate environment. `speed.py` starts this script.

The argument is an .npz file with the arrays of a `BenchmarkData`. The results go to standard output as JSON.
"""

import itertools
import json
import sys

import numpy as np
import pandas as pd
from deep_river.classification import Classifier
from torch import nn

from benchmarks import timing


class DeepRiverClassifier(Classifier):
    def predict_many(self, X: pd.DataFrame) -> pd.Series:
        return self.predict_proba_many(X).idxmax(axis=1)


def create_classifier(data: timing.LabelledArrays, *hidden_sizes: int) -> DeepRiverClassifier:
    X, y = data
    layer_sizes = [X.shape[1], *hidden_sizes, int(y.max()) + 1]
    layers: list[nn.Module] = []
    for input_size, output_size in itertools.pairwise(layer_sizes):
        layers += [nn.Linear(input_size, output_size), nn.ReLU()]
    return DeepRiverClassifier(nn.Sequential(*layers[:-1]), "cross_entropy", "adam")


def main() -> None:
    arrays = list(np.load(sys.argv[1]).values())
    data = timing.BenchmarkData(*zip(arrays[::2], arrays[1::2], strict=True))
    results = timing.time_wide_stream(create_classifier(data.wide_train, 512, 64), data)
    results |= timing.time_narrow_stream(lambda: create_classifier(data.narrow, 64, 64), data)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
