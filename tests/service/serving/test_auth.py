import pytest

from liquid_service.errors import RejectedError
from liquid_service.serving.api.auth import Authorizer
from liquid_service.settings import Settings
from tests.service.drifting_stream import PROBE_ROWS, encode_batch

BOTH_TOKENS = {"predict_token": "predictor", "teach_token": "teacher"}
READ_PATHS = ("/status", "/metrics", "/live.json", "/snapshots")
TRAINING_PATHS = ("/learn", "/label")


def get_status_codes(service, token=None, **headers):
    """Return the distinct status codes of the read routes, then of /predict, then of the teach routes."""
    options = {"token": token, "headers": headers}
    read_codes = {service.get(path, **options).status_code for path in READ_PATHS}
    predict_code = service.post("/predict", json={"X": PROBE_ROWS}, **options).status_code
    training_codes = {service.post(path, content=encode_batch(0), **options).status_code for path in TRAINING_PATHS}
    return (*read_codes, predict_code, *training_codes)


@pytest.mark.parametrize(
    ("token_settings", "request_token", "expected"),
    [
        ({}, None, (200, 200, 200)),
        (BOTH_TOKENS, None, (401, 401, 401)),
        (BOTH_TOKENS, "wrong", (401, 401, 401)),
        (BOTH_TOKENS, "predictor", (200, 200, 401)),
        (BOTH_TOKENS, "teacher", (200, 401, 200)),
        ({"teach_token": "teacher"}, None, (200, 200, 401)),
        ({"predict_token": "predictor"}, "predictor", (200, 200, 403)),
    ],
)
def test_token_grants_only_its_access_level(start_service, token_settings, request_token, expected):
    assert get_status_codes(start_service(**token_settings), request_token) == expected


def test_public_routes_need_no_token_and_other_routes_need_the_matching_token(start_service):
    service = start_service(**BOTH_TOKENS)
    for path in ("/healthz", "/readyz", "/", "/docs"):
        assert service.get(path, headers={"Host": "10.1.2.3:8000"}).status_code == 200
    assert service.post("/rollback", json={"snapshot": 1, "mode": "skip"}, token="predictor").status_code == 401
    assert service.get("/dead-letters", token="predictor").status_code == 401
    assert service.request("HEAD", "/status").status_code == 401
    assert service.post("/v2/models/liquid/infer", json={}, token="teacher").status_code == 401


def test_anonymous_loopback_service_rejects_foreign_origin_and_host(start_service):
    service = start_service()
    for origin in ("https://page.example", "null", "http://localhost:3000"):
        assert get_status_codes(service, Origin=origin) == (200, 403, 403)
    for host in ("page.example", "localhost.page.example:8000", "127.0.0.1.page.example"):
        assert get_status_codes(service, Host=host) == (403, 403, 403)
    assert "access-control-allow-origin" not in service.request("OPTIONS", "/learn").headers
    assert service.post_and_parse("/learn", encode_batch(0), headers={"Host": "[::1]:8000"})["offset"] == 0


def test_non_loopback_service_requires_a_token_or_allow_anonymous():
    headers = {b"host": b"models.example"}
    with pytest.raises(RejectedError, match="no predict_token is set"):
        Authorizer(Settings(host="0.0.0.0", teach_token="teacher")).check_access("predict", "POST", headers)
    anonymous_authorizer = Authorizer(Settings(host="0.0.0.0", allow_anonymous=True))
    anonymous_authorizer.check_access("teach", "POST", headers)
    with pytest.raises(RejectedError, match="web page"):
        anonymous_authorizer.check_access("teach", "POST", headers | {b"origin": b"https://page.example"})
