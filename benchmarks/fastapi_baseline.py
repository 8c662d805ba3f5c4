"""The baseline for HTTP predictions: a plain FastAPI app around scikit-learn's MLP.

Arguments: the port, and the directory of the MNIST files.
"""

import sys

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sklearn.neural_network import MLPClassifier

from liquid_stream.datasets import split_mnist


class PredictRequest(BaseModel):
    X: list[dict[str, float]]


def serve_model(port: int, mnist_directory: str) -> None:
    net = MLPClassifier((512, 64), random_state=0)
    for X, y in list(split_mnist(mnist_directory).batches(128))[::5]:
        net.partial_fit(X.to_numpy() / 255, y, classes=range(10))
    column_names = list(X.columns)
    app = FastAPI()

    @app.post("/predict")
    async def predict(request: PredictRequest) -> dict[str, list]:
        pixels = np.array([[row[name] for name in column_names] for row in request.X], np.float32)
        probabilities = net.predict_proba(pixels / 255)
        return {"predictions": probabilities.argmax(1).tolist(), "probabilities": probabilities.tolist()}

    uvicorn.run(app, port=port, access_log=False, log_level="warning")


if __name__ == "__main__":
    serve_model(int(sys.argv[1]), sys.argv[2])
