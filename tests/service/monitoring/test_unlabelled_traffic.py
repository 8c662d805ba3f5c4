"""What a service reports about the rows that it predicts."""

import json

import pytest

from liquid_stream import PerformanceEstimator
from tests.service.drifting_stream import encode_batch, generate_batch, train_reference_model
from tests.service.keyed import tenants


def learn_batches(service, batch_count):
    for batch_index in range(batch_count):
        service.post_and_parse("/learn", encode_batch(batch_index))
    return service.wait_for_status(rows_learned=16 * batch_count)


def wait_for_estimates(service, row_count):
    def get_estimates():
        estimates = service.get_status()["estimated_scores"]
        return estimates if estimates["rows"] == row_count else None

    return service.wait_until(get_estimates, f"estimates of {row_count} rows")


def test_replica_estimates_the_scores_of_http_and_topic_predictions(start_service, broker, kafka_settings, topic):
    learn_batches(start_service(**kafka_settings), 10)
    broker.create_topic(f"{topic}-requests")
    replica = start_service(**kafka_settings, role="replica", predict_topic=f"{topic}-requests")
    replica.wait_for_status(rows_learned=160)
    X, _ = generate_batch(10, row_count=100)
    replica.post_and_parse("/predict", {"X": X[:30]})
    broker.produce_messages(f"{topic}-requests", [json.dumps({"X": X[30:]}).encode()])
    estimates = wait_for_estimates(replica, 100)

    estimator = PerformanceEstimator()
    estimator.update(train_reference_model(range(10)).explain_many(X))
    assert estimates == pytest.approx(estimator.compute_scores(positive=replica.get_status()["scores"]["positive"]))
    metrics = replica.get_metrics()
    assert metrics["liquid_estimated_rows"] == 100
    assert metrics["liquid_estimated_recall_ratio"] == estimates["positive_recall"]
    for name in "accuracy", "precision", "roc_auc":
        assert metrics[f"liquid_estimated_{name}_ratio"] == estimates[name]


def test_trainer_estimates_the_scores_of_unlabelled_events(start_service, broker, kafka_settings, topic):
    broker.create_topic(topic)
    service = start_service(**kafka_settings, label_field="kind", id_field="id")
    learn_batches(service, 10)
    X, _ = generate_batch(10, row_count=100)
    broker.produce_messages(topic, [json.dumps(row | {"id": index}).encode() for index, row in enumerate(X)])
    assert wait_for_estimates(service, 100)["accuracy"] > 0.95


def test_restart_keeps_the_history_of_predictions_and_the_rows_of_the_scores(start_service):
    service = start_service()
    before_restart = learn_batches(service, 10)
    service.wait_for_snapshot()
    service.post_and_parse("/predict", {"X": generate_batch(10, row_count=70)[0]})
    service.stop()

    restarted = start_service(state_dir=service.state_dir)
    assert sum(point["predicted"] for point in restarted.get("/live.json").json()["points"]) == 70
    X, y = generate_batch(11, row_count=5)
    restarted.post_and_parse("/learn", {"X": X, "y": y})
    status = restarted.wait_for_status(rows_learned=165)
    assert status["accuracy"] == pytest.approx((160 * before_restart["accuracy"] + 5) / 165)
    assert (status["scores"]["accuracy_rows"], status["scores"]["rows"]) == (165, 165 - 16)
    metrics = restarted.get_metrics()
    assert [metrics[f"liquid_window_rows{{score={name}}}"] for name in ("accuracy", "probability")] == [165, 165 - 16]


def test_keyed_service_reports_estimates_and_a_missing_column(start_service):
    service = start_service(key_field="tenant")
    tenants.learn_batches(service, [tenants.generate_batch(0, 300)])
    X, _ = tenants.generate_batch(1, 300)
    service.post_and_parse("/predict", {"X": X})
    status = service.wait_for_status(sampled_rows=300, shifted_columns=[])
    assert status["estimated_scores"]["accuracy"] > 0.9

    service.post_and_parse("/predict", {"X": [{"tenant": row["tenant"]} for row in X]})
    (shift,) = service.wait_until(lambda: service.get_status()["shifted_columns"], "a shifted column")
    assert (shift["column"], shift["how"]) == ("amount", "more often missing")
    assert shift["size"] > 0.5
