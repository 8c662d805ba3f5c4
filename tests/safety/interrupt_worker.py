"""Interrupt models with real signals at random times. test_interrupts.py runs this module as a subprocess."""

import itertools
import os
import pickle
import random
import signal
import sys
import threading

import numpy as np

from liquid_stream import LiquidClassifier
from tests.safety.models import MODEL_FACTORIES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

X, y = generate_blobs(range(4), 1024)
ROWS = X.to_dict("records")
# The inputs are built in advance, because pandas may catch the exception of a signal handler that interrupts it.
LABELS = y.tolist()
FRAMES = [X.assign(**{f"extra{index}": 0.0}) for index in range(20)]
OPERATIONS = {
    "learn_many": lambda model, step: model.learn_many(FRAMES[step % len(FRAMES)], y),
    "learn_one": lambda model, step: model.learn_one(ROWS[step % len(ROWS)], LABELS[step % len(ROWS)]),
    "observe_many": lambda model, step: model.observe_many(X, y),
    "explain_many": lambda model, step: model.explain_many(X),
    "predict_one": lambda model, step: model.predict_one(ROWS[step % len(ROWS)]),
    "predict_proba_one": lambda model, step: model.predict_proba_one(ROWS[step % len(ROWS)]),
}


def raise_timeout(signal_number, frame):
    raise TimeoutError


def run_until_interrupted(operation, model, signal_number, delay_seconds):
    start_lock = threading.Lock()
    # Python discards the exception of a handler that runs within a finalizer or a weak reference's callback.
    discarded_exceptions = []
    sys.unraisablehook = discarded_exceptions.append

    def send_signal():
        start_lock.acquire()  # blocks until the main thread is inside the try block
        os.kill(os.getpid(), signal_number)

    start_lock.acquire()
    timer = threading.Timer(delay_seconds, send_signal)
    timer.start()
    try:
        start_lock.release()
        for step in itertools.count(random.randrange(len(ROWS))):
            operation(model, step)
            if discarded_exceptions:
                raise discarded_exceptions[0].exc_value
    except KeyboardInterrupt, TimeoutError:
        timer.join()


def main():
    random.seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, raise_timeout)
    for name, create_model in MODEL_FACTORIES.items():
        model = train_in_batches(create_model(), X, y)
        is_liquid = isinstance(model, LiquidClassifier)
        operations = list(OPERATIONS.values()) if is_liquid else [OPERATIONS["learn_many"], OPERATIONS["learn_one"]]
        repeat_count = 20 if name == "default" else 4
        for operation in operations * repeat_count:
            signal_number = random.choice([signal.SIGINT, signal.SIGINT, signal.SIGALRM])
            run_until_interrupted(operation, model, signal_number, random.uniform(0, 0.01))
            assert compute_accuracy(model, X[:200], y[:200]) > 0.95
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if is_liquid:
                assert sum(sum(counts.values()) for counts in model.learned) >= model.rows_learned
        restored = LiquidClassifier.from_bytes(model.to_bytes()) if is_liquid else pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(restored.predict_proba_many(X), model.predict_proba_many(X))
        print(name)


if __name__ == "__main__":
    main()
