"""Encoded columns: accuracy against offline logistic regression, and throughput against the encoder alone.

python -m benchmarks.encoders FILE COLUMN=ENCODER [--speed ROWS]

FILE is a Parquet file with the columns COLUMN, `label` and `part`, which is `train` or `test`.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV

from liquid_service.client import encode_json
from liquid_stream import LiquidClassifier, warm_up
from liquid_stream.encoders import load_encoder
from tests.service.harness import ServiceProcess

BATCH_SIZE = 128
CLIENT_COUNT = 32


def benchmark_accuracy(frame: pd.DataFrame, column: str, encoder_name: str) -> None:
    """Train on all rows with the classes in ten consecutive groups, and on ten rows per class, class by class."""
    frame = frame.assign(**{column: load_encoder(encoder_name).encode_values(frame[column].tolist())})
    classes = np.random.default_rng(0).permutation(np.unique(frame["label"]))
    classes_per_group = max(2, len(classes) // 10)
    group_by_class = {label: index // classes_per_group for index, label in enumerate(classes)}
    train = frame[frame["part"] == "train"]
    test = frame[frame["part"] == "test"]
    few_shot = train.groupby("label").head(10).sort_values("label", kind="stable")
    grouped = train.sort_values("label", key=lambda y: y.map(group_by_class), kind="stable")
    for title, rows, batch_size in ("all rows", grouped, BATCH_SIZE), ("ten rows per class", few_shot, 10):
        model = LiquidClassifier(seed=0, encoders={column: encoder_name})
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            model.learn_many(batch[[column]], batch["label"])
        accuracy = np.mean(model.predict_many(test[[column]]) == test["label"])
        offline_model = LogisticRegressionCV(Cs=[0.01, 0.1, 1, 10, 100], cv=3, max_iter=300)
        offline_model.fit(np.stack(rows[column]), rows["label"])
        offline_accuracy = offline_model.score(np.stack(test[column]), test["label"])
        print(f"{title}: liquid_stream {accuracy:.1%}, offline {offline_accuracy:.1%}", flush=True)


def load_baseline_encoder(encoder_name: str, is_image: bool) -> Callable[[list[Any], int], object]:
    """Return a function of (values, batch_size) that calls the encoder as its library's documentation does."""
    import torch

    if not is_image:
        from sentence_transformers import SentenceTransformer

        text_model = SentenceTransformer(encoder_name)
        return lambda texts, batch_size: text_model.encode(texts, batch_size=batch_size)
    import timm

    model = timm.create_model(f"hf-hub:{encoder_name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.inference_mode()
    def encode_images(files: list[bytes], batch_size: int) -> None:
        for start in range(0, len(files), batch_size):
            images = [Image.open(io.BytesIO(data)).convert("RGB") for data in files[start : start + batch_size]]
            model(torch.stack([transform(image) for image in images]))

    return encode_images


def benchmark_speed(frame: pd.DataFrame, column: str, encoder_name: str, row_count: int) -> None:
    """Time `learn_many`, /learn and /predict on `row_count` rows each.

    Training calls have `BATCH_SIZE` rows and follow a warm-up on `row_count` other rows. Prediction requests have one
    row. Each rate is compared with the mean of the baseline encoder's runs before and after it, at the baseline's best
    batch size.
    """
    frame = frame.drop_duplicates(column).sample(3 * row_count, random_state=0)
    all_batches = [frame[start : start + BATCH_SIZE] for start in range(0, 2 * row_count, BATCH_SIZE)]
    warmup_batches = all_batches[: len(all_batches) // 2]
    timed_batches = all_batches[len(all_batches) // 2 :]
    encode = load_baseline_encoder(encoder_name, is_image=isinstance(frame[column].iloc[0], bytes))

    def measure_rate(workload: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        workload()
        return row_count / (time.perf_counter() - start_time)

    def measure_baseline_rate(batch_size: int, batches: list[pd.DataFrame]) -> float:
        return measure_rate(lambda: [encode(batch[column].tolist(), batch_size) for batch in batches])

    def compare_with_baseline(title: str, workload: Callable[[], object]) -> None:
        rate = measure_rate(workload)
        baseline_rates.append(measure_baseline_rate(best_batch_size, timed_batches))
        baseline_rate = np.mean(baseline_rates[-2:])
        comparison = f"{rate / baseline_rate:.0%} of the bare encoder's {baseline_rate:.0f}"
        print(f"{title}: {rate:.0f} rows/s, {comparison}", flush=True)

    def train_model(batches: list[pd.DataFrame]) -> None:
        for batch in batches:
            model.learn_many(batch[[column]], batch["label"])

    def train_service(batches: list[pd.DataFrame]) -> None:
        rows_learned = service.get_status()["rows_learned"]
        for batch in batches:
            service.post_and_parse("/learn", encode_json(batch[[column]], batch["label"]))
        service.wait_for_status(rows_learned=rows_learned + row_count)

    warm_up()
    model = LiquidClassifier(seed=0, encoders={column: encoder_name})
    train_model(warmup_batches)
    best_batch_size = max((4, 8, 16, 32, 64), key=lambda size: measure_baseline_rate(size, warmup_batches[:2]))
    baseline_rates = [measure_baseline_rate(best_batch_size, timed_batches)]
    compare_with_baseline("learn_many", lambda: train_model(timed_batches))

    with tempfile.TemporaryDirectory() as directory:
        service = ServiceProcess(directory, encoder={column: encoder_name})
        try:
            service.start()
            train_service(warmup_batches)
            compare_with_baseline("/learn", lambda: train_service(timed_batches))
            service.wait_for_snapshot()
            bodies = [encode_json([{column: value}]) for value in frame[column][2 * row_count :]]
            predict = partial(service.post_and_parse, "/predict")
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                compare_with_baseline(f"/predict, {CLIENT_COUNT} clients", lambda: list(pool.map(predict, bodies)))
        finally:
            service.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("encoder", metavar="COLUMN=ENCODER")
    parser.add_argument("--speed", type=int, metavar="ROWS", help=f"time this many rows, a multiple of {BATCH_SIZE}")
    args = parser.parse_args()
    frame = pd.read_parquet(args.file)
    column, encoder_name = args.encoder.split("=", 1)
    if args.speed:
        benchmark_speed(frame, column, encoder_name, args.speed)
    else:
        benchmark_accuracy(frame, column, encoder_name)


if __name__ == "__main__":
    main()
