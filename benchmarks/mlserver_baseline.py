"""Train scikit-learn's MLP and serve it with MLServer, which needs a separate environment.

Arguments: a directory that contains rows.npz, and the port.
"""

import json
import os
import sys
from pathlib import Path

import joblib
import numpy as np
from sklearn.neural_network import MLPClassifier


def serve_model(directory: Path, port: int) -> None:
    X, y = np.load(directory / "rows.npz").values()
    net = MLPClassifier((512, 64), random_state=0)
    for X_batch, y_batch in zip(np.array_split(X, 100), np.array_split(y, 100), strict=True):
        net.partial_fit(X_batch, y_batch, classes=range(10))
    joblib.dump(net, directory / "model.joblib")

    model_settings = {"name": "liquid", "implementation": "mlserver_sklearn.SKLearnModel"}
    server_settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": 0,
        "metrics_endpoint": None,
        "parallel_workers": 0,
        "debug": False,
    }
    (directory / "model-settings.json").write_text(json.dumps(model_settings))
    (directory / "settings.json").write_text(json.dumps(server_settings))
    os.chdir(directory)
    program = Path(sys.executable).with_name("mlserver")
    os.execv(program, [str(program), "start", str(directory)])


if __name__ == "__main__":
    serve_model(Path(sys.argv[1]), int(sys.argv[2]))
