"""The demo on class-incremental handwritten digits, which compares the service with a single net."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from liquid_service.client import HttpSender, call, encode_json
from liquid_service.commands._demo_utils import print_flushed, wait_for_status
from liquid_service.commands._input import show_progress
from liquid_service.service import Service
from liquid_stream import LiquidClassifier, SingleLearner
from liquid_stream.datasets import Context, Scenario, load_stream
from liquid_stream.evaluation import Score

BATCH_ROWS = 32
PREDICT_REQUEST_ROWS = 16
PASS_COUNT = 5
"""Each context is repeated, because there are only about 290 training rows for each pair of digits."""
MAX_SHIFT_PIXELS = 0.5
"""Every image is shifted at random. The model would memorise exact repeats, and then find all other rows novel."""


def run_demo(service: Service, rows_per_second: float) -> None:
    scenario = create_scenario()
    single_net = LiquidClassifier(SingleLearner(), n_voters=1, seed=0)
    _stream_digits(service, single_net, scenario, rows_per_second)
    _print_report(service, single_net, scenario)


def create_scenario() -> Scenario:
    """Return the pairs of digits. `train` has one more context than `test`: the first pair again."""
    digits = load_stream("split-digits").prolonged(PASS_COUNT)
    rng = np.random.default_rng(0)
    train = [_shift_images(context, rng) for context in (*digits.train, digits.train[0])]
    test = [_shift_images(context, rng) for context in digits.test]
    return Scenario(tuple(train), tuple(test))


def _shift_images(context: Context, rng: np.random.Generator) -> Context:
    images = context.X.to_numpy().reshape(-1, 8, 8)
    offsets = rng.uniform(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS, (len(images), 2))
    pixels = [
        ndimage.shift(image, offset, order=1, mode="grid-constant").ravel()
        for image, offset in zip(images, offsets, strict=True)
    ]
    return replace(context, raw_features=pd.DataFrame(pixels, columns=context.X.columns).round(2))


def _request_predictions(service: Service, context: Context) -> list[Any]:
    return list(call(service.url, "/predict", encode_json(context.X))["predictions"])


def _stream_digits(service: Service, single_net: LiquidClassifier, scenario: Scenario, rows_per_second: float) -> None:
    """Train both models on each pair of digits, and then on the first pair again.

    After each batch, the service also predicts random test rows of the pairs so far.
    """
    print_flushed(
        f"Handwritten digits arrive two classes at a time, each image {PASS_COUNT} times with a random shift."
    )
    print_flushed("The model is never told when the classes change, and has no replay buffer.\n")
    wait_for_status(service, ready=True)
    rng = np.random.default_rng(0)
    total_row_count = 0
    with HttpSender(service.url) as sender:
        for context_number, context in enumerate(scenario.train, start=1):
            test_rows = Context.concatenate(scenario.test[:context_number])
            title = f"digits {context.name}"
            if context_number > len(scenario.test):
                title += " again"
            with show_progress(f"  {title}", len(context)) as progress:
                row_count = 0
                start_time = time.monotonic()
                for X, y in context.batches(BATCH_ROWS):
                    sender.send(encode_json(X, y))
                    single_net.learn_many(X, y)
                    sample_indices = rng.integers(len(test_rows), size=PREDICT_REQUEST_ROWS)
                    _request_predictions(service, test_rows.take_rows(sample_indices))
                    row_count += len(y)
                    progress(row_count)
                    time.sleep(max(0, start_time + row_count / rows_per_second - time.monotonic()))
            total_row_count += row_count
            status = wait_for_status(service, rows_learned=total_row_count)
            students = ", ".join(map(str, status["students"]))
            print_flushed(f"  {title:<18}{total_row_count:>6,} rows so far    learning: voter {students}")


def _print_report(service: Service, single_net: LiquidClassifier, scenario: Scenario) -> None:
    print_flushed("\nRows learned by each voter")
    for voter, class_counts in enumerate(service.node.require_view().model.learned):
        if class_counts:
            listing = ", ".join(f"{count:,} of digit {label}" for label, count in sorted(class_counts.items()))
            print_flushed(f"  voter {voter}: {listing}")

    print_flushed(f"\n{'Accuracy on held-out rows':<30}{'liquid ensemble':>22}{'single net':>22}")
    for context in *scenario.test, Context.concatenate(scenario.test, "0 to 9"):
        ensemble_bar = _format_accuracy_bar(context, _request_predictions(service, context))
        single_net_bar = _format_accuracy_bar(context, single_net.predict_many(context.X))
        print_flushed(f"  {'digits ' + context.name:<28}{ensemble_bar:>22}{single_net_bar:>22}")


def _format_accuracy_bar(context: Context, predictions: Any) -> str:
    accuracy = Score().update(context.y, predictions).accuracy
    return f"{'#' * round(12 * accuracy):.<12}{accuracy:>6.0%}"
