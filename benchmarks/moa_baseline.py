"""Run a MOA ensemble of 30 trees through CapyMOA, which needs a separate environment.

Arguments: an .npz file with X and y, a key of `ALGORITHMS`, and the batch size. The file is overwritten with the arrays
`probabilities` and `seconds`.
"""

import sys
import time

import numpy as np
from capymoa.classifier import AdaptiveRandomForestClassifier, StreamingRandomPatches
from capymoa.stream import NumpyStream

ALGORITHMS = {"forest": AdaptiveRandomForestClassifier, "patches": StreamingRandomPatches}


def run_prequential(path: str, algorithm: str, batch_size: int) -> None:
    X, y = np.load(path).values()
    stream = NumpyStream(X, y, target_type="categorical")
    probabilities = np.zeros((len(y), y.max() + 1))
    model = ALGORITHMS[algorithm](stream.get_schema(), ensemble_size=30, random_seed=0)
    start_time = time.perf_counter()
    for start in range(0, len(y), batch_size):
        instances = [stream.next_instance() for _ in y[start : start + batch_size]]
        for row_index, instance in enumerate(instances, start):
            row_probabilities = model.predict_proba(instance)
            if row_probabilities is not None:
                probabilities[row_index, : len(row_probabilities)] = row_probabilities
        for instance in instances:
            model.train(instance)
    np.savez(path, probabilities=np.nan_to_num(probabilities), seconds=time.perf_counter() - start_time)


if __name__ == "__main__":
    run_prequential(sys.argv[1], sys.argv[2], int(sys.argv[3]))
