import pytest

from tests.service.keyed import tenants


def list_operations(service):
    paths = service.get("/openapi.json").json()["paths"]
    return [(path, method, operation) for path, item in paths.items() for method, operation in item.items()]


def get_request_example(operation):
    if "requestBody" not in operation:
        return None
    return operation["requestBody"]["content"]["application/json"]["schema"]["examples"][0]


@pytest.mark.parametrize("settings", [{}, {"key_field": "tenant"}], ids=["single", "keyed"])
def test_every_json_response_has_an_example_and_no_example_reverts_the_model(start_service, settings):
    service = start_service(**settings)
    tenants.learn_batches(service, [tenants.generate_batch(0)])
    for path, method, operation in list_operations(service):
        for status_code, response in operation["responses"].items():
            if media_type := response.get("content", {}).get("application/json"):
                assert media_type.get("example"), f"add {path} {status_code} to response_examples.json"
        if path.endswith(("/rollback", "/delete")):
            assert service.request(method, path, json=get_request_example(operation)).status_code in (404, 422)
    assert service.get_status()["rows_learned"] == 60


def test_response_examples_have_only_fields_of_the_real_responses(start_service):
    service = start_service()
    checked_count = 0
    for path, method, operation in list_operations(service):
        (media_type,) = operation["responses"]["200"]["content"].values()
        example = media_type.get("example")
        if not isinstance(example, dict) or path == "/rollback":
            continue
        url = path.format(name="liquid", version="latest")
        response = service.request(method, url, json=get_request_example(operation))
        if response.status_code == 200:
            assert example.keys() <= response.json().keys(), path
            checked_count += 1
        service.wait_until(lambda: service.get_status()["rows_learned"], "the example rows to be learned")
    assert checked_count >= 18
