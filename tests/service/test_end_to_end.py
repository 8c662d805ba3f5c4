import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from liquid_service.client import HttpSender, KafkaSender, encode_arrow, encode_json
from liquid_service.settings import KafkaSettings
from liquid_stream import LiquidClassifier
from tests.service.drifting_stream import assert_serves_model, encode_batch, train_reference_model


def test_digits_from_kafka_produce_predictions_and_metrics(start_service_process, kafka_settings):
    X, y = load_digits(return_X_y=True, as_frame=True)
    X_train = X[:1500]
    X_test = X[1500:]
    # Produce before the service starts: it must read from the earliest offset.
    with KafkaSender(KafkaSettings(**kafka_settings)) as sender:
        for start in range(0, 1500, 50):
            encode = encode_arrow if start % 100 else encode_json
            sender.send(encode(X_train[start : start + 50], y[start : start + 50]))
    service = start_service_process(is_forked=False, **kafka_settings)
    service.wait_for_status(rows_learned=1500, lag=0, rejected=0)

    response = service.post_and_parse("/predict", encode_json(X_test))
    assert (pd.Series(response["predictions"], X_test.index) == y[1500:]).mean() > 0.85
    assert response["model_version"] == 30
    assert response["labels"] == list(range(10))
    assert all(abs(sum(row) - 1) < 1e-9 for row in response["probabilities"])
    assert all(abs(sum(row.values()) - 1) < 0.01 for row in response["experts"])

    metrics = service.get_metrics()
    assert sum(value for name, value in metrics.items() if name.startswith("liquid_guru{role=student")) >= 1
    assert metrics["liquid_accuracy_ratio"] > 0.6
    assert service.stop() == 0


def test_sigterm_saves_a_snapshot_and_restart_resumes_from_it(start_service_process, log_settings):
    service = start_service_process(**log_settings, snapshot_seconds=3600)
    with HttpSender(service.url) as sender:
        for batch_index in range(25):
            sender.send(encode_batch(batch_index))
    service.wait_for_status(rows_learned=400)
    assert service.stop() == 0
    service.start()
    service.wait_until(lambda: "Training" in service.log, "training to start")
    assert "Training from 400 rows" in service.log
    service.post_and_parse("/learn", encode_batch(25))
    assert_serves_model(service, train_reference_model(range(26)))


def test_rows_with_ids_and_timestamps_are_learned_with_default_settings(start_service, kafka_settings):
    rng = np.random.default_rng(0)
    departure_hours = np.arange(8000) // 40 + rng.integers(3, size=8000)
    tail_numbers = rng.integers(3000, size=8000)
    X = pd.DataFrame(
        {
            "departs": pd.Timestamp("2013-01-01", tz="UTC") + pd.to_timedelta(departure_hours, "h"),
            "tail": [f"N{number}" for number in tail_numbers],
            "origin": rng.choice(["EWR", "JFK"], 8000),
        }
    )
    service = start_service(**kafka_settings)
    model = LiquidClassifier(seed=0)
    with KafkaSender(KafkaSettings(**kafka_settings)) as sender:
        for start in range(0, 8000, 100):
            rows = X[start : start + 100]
            y = tail_numbers[start : start + 100] % 2
            encode = encode_json if start % 200 else encode_arrow
            sender.send(encode(rows, y))
            model.learn_many(rows, y)
    service.wait_for_status(
        rows_learned=8000, rejected=0, columns={"departs": "clock", "tail": "category", "origin": "category"}
    )
    response = service.post_and_parse("/predict", encode_json(X[-50:]))
    assert response["probabilities"] == model.explain_many(X[-50:]).probabilities.tolist()
