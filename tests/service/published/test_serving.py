"""`serve --models-from`."""

import pytest

from liquid_service.published.directory import ModelDirectory, PublishedModel, compute_key_digest
from liquid_service.settings import Settings
from tests.service.tenant_events import TENANTS, generate_events, get_true_label, run_library_loop

QUERIES = [{"tenant": tenant, "amount": amount, "channel": "a"} for tenant in TENANTS for amount in (-1.5, 1.5)]


@pytest.fixture(scope="module")
def trained_model():
    model, _ = run_library_loop(generate_events(200))
    return model


def publish_keys(directory, model, keys):
    for key in map(str, keys):
        directory.publish_model(PublishedModel(key, model.get_statistics(key).rows_learned, model.export_key(key)))


def test_service_serves_published_models_and_loads_new_ones(start_service, trained_model, tmp_path):
    directory = ModelDirectory(str(tmp_path / "models"))
    publish_keys(directory, trained_model, TENANTS[:1])
    service = start_service(models_from=(tmp_path / "models").as_uri(), key_field="tenant")
    predictions = service.post_and_parse("/predict", {"X": QUERIES})["predictions"]
    assert predictions == ["low-0", "high-0"] + [None] * (len(QUERIES) - 2)

    publish_keys(directory, trained_model, TENANTS[1:])
    rows_learned = sum(statistics.rows_learned for statistics in trained_model.statistics.values())
    service.wait_for_status(role="replica", keys=len(TENANTS), rows_learned=rows_learned, model_version=rows_learned)
    response = service.post_and_parse("/predict", {"X": QUERIES})
    assert response["predictions"] == [get_true_label(query["tenant"], query["amount"]) for query in QUERIES]
    assert response["probabilities"] == trained_model.explain_many(QUERIES).probabilities.tolist()
    assert service.get("/keys/export", params={"key": "acme"}).content == trained_model.export_key("acme")
    for path in "/metrics", "/live.json", "/keys", "/dead-letters":
        assert service.get(path).status_code == 200, path

    requests = {
        "/learn": {"x": QUERIES[0], "y": "low-0"},
        "/predict": {"x": QUERIES[0], "ids": ["first"]},
        "/keys/delete": {"key": "acme"},
    }
    for path, body in requests.items():
        response = service.post(path, json=body)
        assert (response.status_code, "only predicts" in response.text) == (409, True), path
    assert not service.state_dir.exists()


def test_status_reports_a_missing_directory_and_a_corrupt_model_until_they_are_fixed(
    start_service, trained_model, tmp_path
):
    service = start_service(ready=False, models_from=str(tmp_path / "models"), key_field="tenant")
    service.wait_until(lambda: "cannot be listed" in (service.get_status()["paused"] or ""), "the missing directory")
    assert service.get("/readyz").status_code == 503
    directory = ModelDirectory(str(tmp_path / "models"))
    directory.publish_model(PublishedModel("acme", 1, b"corrupt"))
    digest = compute_key_digest("acme")
    service.wait_until(lambda: digest in (service.get_status()["paused"] or ""), "the corrupt model")
    publish_keys(directory, trained_model, ["acme"])
    service.wait_for_status(ready=True, keys=1, paused=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "models_from needs key_field"),
        ({"key_field": "tenant", "kafka": "unused.invalid"}, "kafka cannot be set with models_from"),
        ({"key_field": "tenant", "shared_model": True}, "shared_model cannot be set with models_from"),
        ({"key_field": "tenant", "threshold": 0}, "threshold cannot be set with models_from"),
    ],
)
def test_settings_that_models_from_would_ignore_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings(models_from="models", **settings)
