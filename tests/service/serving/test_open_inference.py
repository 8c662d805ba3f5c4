from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.service.drifting_stream import encode_batch

POINTS = np.array([[0, 0], [4, 4], [0, 0]], np.float32)


def create_input(name, values, is_binary=True):
    infer_input = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return infer_input.set_data_from_numpy(values, binary_data=is_binary)


def convert_to_rows(points):
    return [{"p0": p0, "p1": p1} for p0, p1 in points.tolist()]


def open_triton_client(service):
    return closing(triton.InferenceServerClient(service.url.removeprefix("http://")))


@pytest.fixture
def start_trained_service(start_service):
    """Start a service that has learned the first of two labels at (0, 0) and the second at (4, 4)."""

    def start_and_train(labels, **settings):
        service = start_service(**settings)
        rows = [{"p0": 0, "p1": 0, "sky": "clear"}, {"p0": 4, "p1": 4, "sky": "grey"}] * 8
        for _ in range(10):
            service.post_and_parse("/learn", {"X": rows, "y": labels * 8})
        service.wait_for_status(rows_learned=160)
        return service

    return start_and_train


@pytest.mark.parametrize("is_binary", [True, False])
def test_infer_matches_predict(start_trained_service, is_binary):
    service = start_trained_service([7, 9])
    sky_values = np.array(["clear", "grey", "clear"], object)
    rows = convert_to_rows(POINTS)
    rows_with_sky = [row | {"sky": sky} for row, sky in zip(rows, sky_values, strict=True)]
    inputs_with_sky = [
        create_input("sky", sky_values, is_binary),
        create_input("p1", POINTS[:, 1]),
        create_input("p0", POINTS[:, :1], is_binary=False),
    ]
    outputs = None
    if not is_binary:
        outputs = [triton.InferRequestedOutput(name, False) for name in ("predictions", "probabilities")]
    with open_triton_client(service) as client:
        for inputs, parameters, X in [
            ([create_input("p", POINTS, is_binary)], None, rows),
            ([create_input("input-0", POINTS.astype(np.uint8), is_binary)], {"features": "p0,p1"}, rows),
            (inputs_with_sky, None, rows_with_sky),
        ]:
            result = client.infer("liquid", inputs, outputs=outputs, parameters=parameters, request_id="r1")
            assert result.as_numpy("predictions").tolist() == [7, 9, 7]
            expected = service.post_and_parse("/predict", {"X": X})["probabilities"]
            np.testing.assert_allclose(result.as_numpy("probabilities"), expected, atol=1e-6)
            assert result.get_response()["id"] == "r1"
            assert result.get_response()["model_version"] == "10"


def test_triton_client_receives_metadata_string_labels_and_errors(start_trained_service):
    with open_triton_client(start_trained_service(["dry", "Regen ☂"])) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("liquid", "10")
        assert not client.is_model_ready("other")
        assert not client.is_model_ready("liquid", "9")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]

        metadata = client.get_model_metadata("liquid")
        datatypes = {model_input["name"]: model_input["datatype"] for model_input in metadata["inputs"]}
        assert datatypes == {"p0": "FP64", "p1": "FP64", "sky": "BYTES"}
        assert metadata["outputs"][0] == {"name": "predictions", "datatype": "BYTES", "shape": [-1]}

        result = client.infer("liquid", [create_input("p", POINTS)])
        assert [label.decode() for label in result.as_numpy("predictions")] == ["dry", "Regen ☂", "dry"]

        for inputs, options, expected_message in [
            ([create_input("input-0", POINTS)], {}, "knows none of the features"),
            ([create_input("p", POINTS)], {"parameters": {"features": "p0"}}, "2 columns"),
            ([create_input("p0", POINTS[:, 0]), create_input("p1", POINTS[:2, 0])], {}, "first dimension"),
            ([create_input("p", POINTS).set_shape([4, 2])], {}, "does not fit"),
            ([create_input("p", POINTS)], {"outputs": [triton.InferRequestedOutput("score")]}, "no output 'score'"),
        ]:
            with pytest.raises(InferenceServerException, match=expected_message):
                client.infer("liquid", inputs, **options)


@pytest.mark.parametrize(
    ("labels", "datatype", "placeholder"),
    [
        ([False, True], "BOOL", False),
        ([7, 9], "INT64", 0),
        ([0.5, 1.5], "FP64", np.nan),
        (["dry", "None"], "BYTES", ""),
    ],
)
def test_abstained_output_marks_null_predictions(start_trained_service, labels, datatype, placeholder):
    service = start_trained_service(labels, abstain=0.8)
    points = np.linspace([0, 0], [4, 4], 201)
    predictions = service.post_and_parse("/predict", {"X": convert_to_rows(points)})["predictions"]
    assert set(predictions) == {None, *labels}
    with open_triton_client(service) as client:
        metadata = client.get_model_metadata("liquid")
        assert {"name": "abstained", "datatype": "BOOL", "shape": [-1]} in metadata["outputs"]
        for is_binary in True, False:
            outputs = [triton.InferRequestedOutput(name, is_binary) for name in ("predictions", "abstained")]
            result = client.infer("liquid", [create_input("p", points, is_binary)], outputs=outputs)
            assert result.get_output("predictions")["datatype"] == datatype
            assert result.as_numpy("abstained").tolist() == [label is None for label in predictions]
            values = result.as_numpy("predictions").tolist()
            decoded_values = [value.decode() if isinstance(value, bytes) else value for value in values]
            np.testing.assert_equal(decoded_values, [placeholder if label is None else label for label in predictions])


def test_no_row_is_abstained_by_default(start_trained_service):
    with open_triton_client(start_trained_service([7, 9])) as client:
        assert client.infer("liquid", [create_input("p", POINTS)]).as_numpy("abstained").tolist() == [False] * 3


def test_health_routes_report_ready_only_after_training(start_service):
    service = start_service()

    def get_health_responses():
        responses = [service.get(f"/v2/{path}") for path in ("health/live", "health/ready", "models/liquid/ready")]
        return [(response.status_code, response.json()) for response in responses]

    assert get_health_responses() == [
        (200, {"live": True}),
        (503, {"ready": False}),
        (503, {"name": "liquid", "ready": False}),
    ]
    service.post_and_parse("/learn", encode_batch(0))
    service.wait_for_status(rows_learned=16)
    assert get_health_responses() == [
        (200, {"live": True}),
        (200, {"ready": True}),
        (200, {"name": "liquid", "ready": True}),
    ]


def test_openapi_schema_of_readiness_503_requires_no_error_field(start_service):
    document = start_service().get("/openapi.json").json()
    responses = document["paths"]["/v2/models/{name}/ready"]["get"]["responses"]
    assert responses["503"]["content"]["application/json"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        ([4, 4, None, 0], None),
        ([[4, 4], [0, 0]], None),
        ([4, 4, 0, "0"], "got `str`"),
        ([[4], [4, 0, 0]], "got `array`"),
    ],
)
def test_json_data_can_be_flat_or_nested_and_must_be_numeric(start_trained_service, data, expected_error):
    request = {"inputs": [{"name": "p", "shape": [2, 2], "datatype": "FP32", "data": data}]}
    response = start_trained_service([7, 9]).post("/v2/models/liquid/infer", json=request).json()
    if expected_error:
        assert expected_error in response["error"]
    else:
        assert response["outputs"][0]["data"][0] == 9
