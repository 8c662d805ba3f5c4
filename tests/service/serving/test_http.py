import json
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest

from liquid_service.client import encode_arrow, encode_json
from liquid_service.serving.api import admission
from tests.processes import run_command, wait_until
from tests.service.drifting_stream import (
    PROBE_ROWS,
    assert_serves_model,
    encode_batch,
    generate_batch,
    train_reference_model,
)

INCOMPLETE_REQUEST = b"POST /learn HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n%b\r\n{"
"""A request whose body never ends. The placeholder takes additional header lines."""


def open_connection(service):
    return socket.create_connection(("127.0.0.1", httpx.URL(service.url).port))


def test_predict_accepts_an_untrained_model_and_an_empty_batch(start_service):
    service = start_service()
    response = service.post_and_parse("/predict", {"x": {"a": 1}})
    assert (response["predictions"], response["labels"], response["model_version"]) == ([None], [], 0)
    assert service.post_and_parse("/predict", {"X": []})["predictions"] == []


@pytest.mark.parametrize("labels", [[1, 2], ["1", "2"], [True, False], [0.5, 1.5]])
def test_predictions_preserve_the_label_type(start_service, labels):
    service = start_service()
    for index in range(40):
        response = service.post_and_parse("/learn", {"x": PROBE_ROWS[index % 2], "y": labels[index % 2]})
        assert response["offset"] == index
    service.wait_for_status(rows_learned=40)
    for body in ({"X": PROBE_ROWS[:2]}, encode_arrow(PROBE_ROWS[:2])):
        assert repr(service.post_and_parse("/predict", body)["predictions"]) == repr(labels)


def test_concurrent_predictions_match_the_reference_model(start_service):
    service = start_service()
    for batch_index in range(30):
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(rows_learned=480)
    model = train_reference_model(range(30))
    batches = [generate_batch(batch_index, row_count=1 + batch_index % 3)[0] for batch_index in range(200)]
    batches[5::10] = [[{"a": 4, "text": "new"}]] * 20
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda X: service.post_and_parse("/predict", {"X": X}), batches))
    for X, response in zip(batches, responses, strict=True):
        expected = model.explain_many(X).probabilities
        assert response["probabilities"] == [pytest.approx(row, abs=1e-4) for row in expected]


def test_invalid_requests_get_a_descriptive_4xx_and_leave_the_model_unchanged(start_service):
    service = start_service(max_rows=20, max_features=10, max_categories=4, max_classes=3, max_body_bytes=10_000)
    for method, path, content, expected_status, expected_text in [
        ("POST", "/learn", b"{", 400, "line 1"),
        ("POST", "/learn", b'{"X": [{"a": 1}]}', 422, '\\"y\\"'),
        ("POST", "/learn", b'{"X": [{"a": 1}], "ids": [1], "served": [1]}', 422, '\\"y\\"'),
        ("POST", "/label", b'{"ids": [1.5], "y": [1]}', 422, "$.ids[0]"),
        ("POST", "/predict", b"{}", 422, '\\"X\\"'),
        ("POST", "/predict", b'{"x": {"a": 1}, "ids": [1, 2]}', 422, "ids"),
        ("POST", "/learn", encode_json(*generate_batch(0, row_count=21)), 413, "max_rows"),
        ("POST", "/learn", encode_json([{f"f{index}": 1 for index in range(11)}], [0]), 413, "max_features"),
        ("POST", "/learn", encode_json([{"a": 1}] * 6, list(range(6))), 413, "classes"),
        ("POST", "/learn", b" " * 10_001, 413, "max_body_bytes"),
        ("POST", "/learn", iter([b" " * 6000] * 2), 413, "max_body_bytes"),
        ("GET", "/learn", None, 405, "POST"),
        ("GET", "/nowhere", None, 404, "/docs"),
    ]:
        response = service.request(method, path, content=content)
        assert response.status_code == expected_status, response.text
        assert expected_text in response.text
    assert service.post("/learn", content=encode_batch(0), headers={"Content-Encoding": "gzip"}).status_code == 415
    assert service.post_and_parse("/learn", encode_batch(0))["offset"] == 0
    assert_serves_model(service, train_reference_model([0]))


def test_unexpected_exception_returns_500_and_is_logged_and_counted(start_service, monkeypatch, caplog):
    def raise_error():
        raise RuntimeError("private detail")

    service = start_service()
    monkeypatch.setattr(service.node.monitor, "render_live_data", raise_error)
    response = service.get("/live.json")
    assert response.status_code == 500
    assert "private detail" not in response.json()["error"]
    assert "private detail" in caplog.text
    assert service.get_metrics()["liquid_http_requests_total{code=500,route=/live.json}"] == 1


def test_request_metrics_are_labelled_with_the_path_template(start_service):
    service = start_service()
    service.get("/v2/models/unknown")
    service.get("/nowhere")
    metrics = service.get_metrics()
    assert metrics["liquid_http_requests_total{code=404,route=/v2/models/{name}}"] == 1
    assert metrics["liquid_http_requests_total{code=404,route=other}"] == 1


def test_mistyped_values_are_parsed_counted_or_rejected_without_affecting_valid_rows(start_service):
    service = start_service()
    valid_batch = {"X": [{"n": 1, "zip": "10115"}, {"n": 2.5, "zip": "80331"}] * 10, "y": [0, 1] * 10}
    parsable_batch = {"X": [{"n": " 2,5", "zip": 80331}, {"n": "N/A", "zip": "10115"}], "y": ["1", 0.0]}
    invalid_batch = {"X": [{"n": "many"}] * 8, "y": [0] * 8}
    service.post_and_parse("/learn", {"x": {"n": "n/a", "zip": 10115}, "y": "0"})
    service.post_and_parse("/learn", valid_batch)
    service.wait_for_status(rows_learned=21)
    for path in ("/learn", "/predict"):
        service.post_and_parse(path, parsable_batch)
        response = service.post(path, json=invalid_batch)
        assert response.status_code == 422
        assert "'n' in row 0 is 'many'" in response.text
        service.post_and_parse(path, valid_batch)
    service.node.log.append_message(json.dumps(invalid_batch).encode())  # like a producer, skip the API's validation
    status = service.wait_for_status(rows_learned=51, rejected=0)
    assert status["labels"] == [0, 1]
    assert status["columns"] == {"n": "number", "zip": "category"}
    assert status["missing"] == {"n": 10, "zip": 8}
    assert service.get_metrics()["liquid_missing_values_total{column=n}"] == 10


def test_columns_setting_overrides_kinds_and_can_change_on_restart(start_service):
    service = start_service(columns="zip=category, note=ignore")
    service.post_and_parse("/learn", {"x": {"zip": 10115, "note": "x", "n": 1}, "y": 0})
    column_kinds = {"zip": "category", "note": "ignored", "n": "number"}
    service.wait_for_status(rows_learned=1, columns=column_kinds)
    service.stop()
    restarted = start_service(state_dir=service.state_dir)
    restarted.wait_for_status(columns=column_kinds)
    restarted.stop()
    reconfigured = start_service(state_dir=service.state_dir, columns='{"n": "category"}')
    reconfigured.wait_for_status(columns={"zip": "category", "n": "category"})


def test_sample_weights_apply_to_labelled_rows_and_late_labels(start_service):
    service = start_service()
    model = train_reference_model([])
    weights = list(range(16))
    ids = list(range(16))
    for batch_index in range(2):
        model.predict_learn_many(*generate_batch(batch_index), weights)
    service.post_and_parse("/learn", encode_json(*generate_batch(0), w=weights))
    X, y = generate_batch(1)
    service.post_and_parse("/predict", {"X": X, "ids": ids})
    service.post_and_parse("/label", {"ids": ["unknown", *ids], "y": ["ant", *y], "w": [99, *weights]})
    assert_serves_model(service, model)


def test_oversized_headers_close_the_connection(start_service):
    with open_connection(start_service()) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nPadding: " + b"x" * 2**26)


def test_id_column_is_accepted_and_does_not_grow_the_model(start_service):
    service = start_service()
    for start in range(0, 3000, 100):
        service.post_and_parse("/learn", {"X": [{"id": f"u{start + index}"} for index in range(100)], "y": [0] * 100})
    assert service.wait_for_status(rows_learned=3000, rejected=0)["features"] < 16


def test_bodies_that_expand_when_decoded_are_rejected_in_bounded_memory(start_service_process):
    service = start_service_process()
    body_size = 16 * 2**20 - 100

    def get_peak_memory_mib():
        process_status = Path(f"/proc/{service.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", process_status)[1]) // 1024

    initial_peak_mib = get_peak_memory_mib()
    for prefix, element, suffix in [
        (b'{"X": [', b"{},", b"{}]}"),
        (b'{"X": [', b"1,", b"1]}"),
        (b'{"X": [', b"12345,", b"1]}"),
        (b'{"y": [', b'"abc",', b"NaN]}"),
        (b'{"x": {"a": ', b"[", b""),
        (b'{"inputs": [', b"{},", b"{}]}"),
    ]:
        body = prefix + element * (body_size // len(element)) + suffix
        for path in ("/learn", "/v2/models/liquid/infer"):
            assert 400 <= service.post(path, content=body).status_code < 500
    assert get_peak_memory_mib() - initial_peak_mib < 400


def test_full_backlog_returns_429(start_service):
    service = start_service(max_backlog=3)
    resume_event = threading.Event()
    service.node.monitor.record_counts = lambda *_: resume_event.wait()  # blocks the trainer's thread
    try:
        responses = [service.post("/learn", content=encode_batch(batch_index)) for batch_index in range(5)]
        assert [response.status_code for response in responses] == [200, 200, 200, 429, 429]
        assert responses[-1].headers["Retry-After"] == "1"
        # A prediction does not wait for the trainer.
        assert service.post("/predict", json={"X": PROBE_ROWS}).status_code == 200
    finally:
        resume_event.set()
    assert_serves_model(service, train_reference_model(range(3)))


@pytest.mark.parametrize("limit", [{"max_in_flight": 2}, {"max_in_flight_bytes": 2010}])
def test_in_flight_limit_returns_503_after_authorization(start_service, limit):
    service = start_service(predict_token="predictor", teach_token="teacher", **limit)

    def get_predict_status_code(token="predictor"):
        return service.post("/predict", json={"X": PROBE_ROWS}, token=token).status_code

    with ExitStack() as slow_connections:
        for _ in range(2):
            connection = slow_connections.enter_context(open_connection(service))
            connection.sendall(INCOMPLETE_REQUEST % b"Authorization: Bearer teacher\r\nExpect: 100-continue\r\n")
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")  # sent once the request is admitted
        assert get_predict_status_code() == 503
        assert get_predict_status_code("wrong") == 401
        assert service.get("/healthz").status_code == 200
    wait_until(lambda: get_predict_status_code() == 200, "status 200")


def test_body_timeout_returns_408_and_releases_capacity(start_service, monkeypatch):
    monkeypatch.setattr(admission, "_BODY_TIMEOUT_SECONDS", 0.2)
    service = start_service(max_in_flight=1)
    with open_connection(service) as connection:
        connection.sendall(INCOMPLETE_REQUEST % b"")
        assert connection.recv(1024).startswith(b"HTTP/1.1 408")
        monkeypatch.undo()
        assert service.post("/predict", json={"X": PROBE_ROWS}).status_code == 200


def test_every_endpoint_accepts_its_openapi_example(start_service):
    service = start_service()
    document = service.get("/openapi.json").json()

    def has_trained_snapshot():
        status = service.get_status()
        return status["rows_learned"] and status["snapshot"]

    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        path_parameters = {
            parameter["name"]: parameter["schema"]["examples"][0]
            for parameter in operation.get("parameters", ())
            if parameter["in"] == "path"
        }
        example = None
        if "requestBody" in operation:
            example = operation["requestBody"]["content"]["application/json"]["schema"]["examples"][0]
        response = service.request(method, path.format(**path_parameters), json=example)
        assert response.status_code == (404 if path == "/rollback" else 200), (path, response.text)
        service.wait_until(has_trained_snapshot, "the example rows to be learned")
    assert len(document["paths"]) > 20
    assert set(re.findall(r"schemas/(\w+)", str(document))) <= document["components"]["schemas"].keys()
    assert service.request("HEAD", "/healthz").status_code == 200


def test_predict_applies_threshold_abstain_reasons_and_worth_labelling(start_service):
    service = start_service(threshold=0.999999, positive="bee")
    for batch_index in range(20):
        service.post_and_parse("/learn", encode_batch(batch_index))
    service.wait_for_status(rows_learned=320)
    X = [*PROBE_ROWS[:2], {"a": 2.0, "b": 0.0, "c": 0.5}]
    assert service.post_and_parse("/predict", {"X": X})["predictions"][::2] == ["ant", "ant"]
    assert service.post_and_parse("/predict", {"X": X, "threshold": 0})["predictions"] == ["bee"] * 3
    response = service.post_and_parse(
        "/predict", {"X": X, "threshold": 0.5, "abstain": 0.99, "reasons": 1, "worth_labelling": 1}
    )
    assert response["predictions"] == ["ant", "bee", None]
    assert response["worth_labelling"] == [2]
    assert [(reason["column"], reason["push"] > 1) for (reason,) in response["reasons"][:2]] == [("a", True)] * 2
    assert service.post("/predict", json={"X": X, "threshold": 2}).status_code == 422


def test_status_reports_no_skill_for_random_imbalanced_labels(start_service):
    service = start_service()
    rng = np.random.default_rng(0)
    for _ in range(20):
        X = [{"a": value} for value in rng.random(1000)]
        y = (rng.random(1000) < 0.003).tolist()
        service.post_and_parse("/learn", encode_json(X, y))
    status = service.wait_for_status(rows_learned=20_000)
    scores = status["scores"]
    assert status["accuracy"] > 0.99
    assert scores["imbalanced"] is True
    assert scores["positive"] is True
    assert scores["skill"] < 0.01
    assert 0.35 < scores["roc_auc"] < 0.65
    assert service.get_metrics()["liquid_skill_ratio"] == scores["skill"]


def test_schemathesis_finds_no_server_error(start_service, tmp_path):
    # Schemathesis also requests rollbacks, and a rollback to an untrained model would make the service unready.
    trained_service = start_service()
    trained_service.post_and_parse("/learn", encode_batch(0))
    trained_service.wait_for_status(rows_learned=16)
    (tmp_path / "model.liquid").write_bytes(trained_service.get("/model").content)
    service = start_service(start_from=tmp_path / "model.liquid")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "liquid"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    report = run_command(
        *[Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", "--checks", checks],
        *["--phases", "examples,coverage,fuzzing", "--max-examples", "30", "--seed", "0", "--no-color"],
        *["--suppress-health-check", "all", "--request-timeout", "120"],
        cwd=tmp_path,
    )
    assert int(re.search(r"(\d+) generated", report)[1]) > 200
    assert service.get("/healthz").status_code == 200
