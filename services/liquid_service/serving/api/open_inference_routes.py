"""The REST routes of the Open Inference Protocol v2."""

import importlib.metadata
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial

import msgspec
import numpy as np
from litestar import Controller, Request, Response
from litestar.params import FromPath

from liquid_service.errors import RejectedError
from liquid_service.messages.json_format import decode_json
from liquid_service.node import Node
from liquid_service.serving.api.context import ApiContext, get_context
from liquid_service.serving.api.handlers import ANY_MEDIA_TYPE, ApiRoute, create_json_response, read_body
from liquid_service.serving.api.tensors import (
    RawTensor,
    Tensor,
    TensorParameters,
    decode_tensor_rows,
    encode_output_tensor,
    get_datatype,
)
from liquid_stream import LiquidClassifier, Verdict, WindowAggregates

_MODEL_PATHS = ["/models/{name:str}", "/models/{name:str}/versions/{version:str}"]
_DATATYPE_BY_COLUMN_KIND = {"number": "FP64", "clock": "FP64", "vector": "FP64"}
_INFER_EXAMPLE = {"inputs": [{"name": "temp", "shape": [2], "datatype": "FP32", "data": [25, 8]}]}
_ABSTENTION_PLACEHOLDERS = {"b": False, "i": 0, "u": 0, "f": np.nan, "O": ""}
"""The prediction of an abstained row, by the `dtype.kind` of the labels."""
_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_MAX_JSON_LENGTH_DIGITS = 19


class RequestedOutput(msgspec.Struct):
    name: str
    parameters: TensorParameters | None = None


class RequestParameters(msgspec.Struct):
    features: str | None = None
    binary_data_output: bool = False


class InferenceRequest(msgspec.Struct):
    """The input tensors of a prediction.

    A tensor of shape [rows] is the feature with the same name. The columns of a wider tensor `p` are the features p0,
    p1 and so on, unless the model has a list column `p`, or the parameter `features` has the comma-separated names of
    all columns.
    """

    inputs: list[Tensor]
    id: str | None = None
    parameters: RequestParameters | None = None
    outputs: list[RequestedOutput] | None = None


class _RawInferenceRequest(InferenceRequest):
    inputs: list[RawTensor]  # type: ignore[assignment]


class InferenceResponse(msgspec.Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None


_REQUEST_DECODER = msgspec.json.Decoder(_RawInferenceRequest)


class OpenInferenceController(Controller):
    """The protocol requires a failed health check to return its flag, instead of an error body."""

    path = "/v2"
    tags = ("Open Inference",)

    @ApiRoute("GET", "/", access_level="public")
    async def get_server_metadata(self) -> dict:
        """Get the server's metadata."""
        return {
            "name": "liquid-stream",
            "version": importlib.metadata.version("liquid-stream"),
            "extensions": ["binary_tensor_data"],
        }

    @ApiRoute("GET", "/health/live", access_level="public", unavailable_type=dict)
    async def get_server_liveness(self, request: Request) -> Response[dict]:
        """Check that no thread has failed."""
        is_live = get_context(request).node.fatal_error is None
        return Response({"live": is_live}, status_code=200 if is_live else 503)

    @ApiRoute("GET", "/health/ready", access_level="public", unavailable_type=dict)
    async def get_server_readiness(self, request: Request) -> Response[dict]:
        """Check that the server can run inference, which requires a model that has learned at least one row."""
        is_ready = _is_ready(get_context(request).node)
        return Response({"ready": is_ready}, status_code=200 if is_ready else 503)

    @ApiRoute("GET", _MODEL_PATHS, access_level="read")
    async def get_model_metadata(
        self, request: Request, name: FromPath[str], version: FromPath[str] = "latest"
    ) -> dict:
        """Get the model's metadata, with one optional input for each column learned so far."""
        node = get_context(request).node
        view = node.require_view()
        _check_model_path(node, name, version, view.version)
        inputs = [
            {
                "name": column,
                "datatype": _DATATYPE_BY_COLUMN_KIND.get(column_kind, "BYTES"),
                "shape": [-1, -1] if column_kind == "vector" else [-1],
            }
            for column, column_kind in _get_column_kinds(view.model, view.aggregates).items()
            if column_kind != "ignored"
        ]
        outputs = [
            {"name": output_name, "datatype": get_datatype(values), "shape": [-1] * values.ndim}
            for output_name, values in _build_output_arrays(view.model.explain_many([])).items()
        ]
        return {
            "name": name,
            "versions": [str(view.version)],
            "platform": "liquid_stream",
            "inputs": inputs,
            "outputs": outputs,
        }

    @ApiRoute("GET", [f"{path}/ready" for path in _MODEL_PATHS], access_level="read", unavailable_type=dict)
    async def get_model_readiness(
        self, request: Request, name: FromPath[str], version: FromPath[str] = "latest"
    ) -> Response[dict]:
        """Check that the model has learned at least one row."""
        node = get_context(request).node
        view = node.view
        _check_model_path(node, name, version, view.version if view else 0)
        is_ready = _is_ready(node)
        return Response({"name": name, "ready": is_ready}, status_code=200 if is_ready else 503)

    @ApiRoute(
        "POST",
        [f"{path}/infer" for path in _MODEL_PATHS],
        access_level="predict",
        request_type=InferenceRequest,
        request_example=_INFER_EXAMPLE,
        media_type=ANY_MEDIA_TYPE,
    )
    async def run_inference(
        self, request: Request, name: FromPath[str], version: FromPath[str] = "latest"
    ) -> Response[InferenceResponse]:
        """Predict tensors. The outputs are predictions, labels, probabilities, experts, novelty and abstained."""
        compute_response = partial(
            _compute_inference_response,
            name=name,
            version=version,
            json_length_header=request.headers.get(_JSON_LENGTH_HEADER),
        )
        return await get_context(request).process_body(compute_response, await read_body(request))


def _is_ready(node: Node) -> bool:
    view = node.view
    return node.fatal_error is None and view is not None and view.model.rows_learned > 0


def _check_model_path(node: Node, name: str, version: str, served_version: int) -> None:
    model_name = node.settings.model_name
    if name != model_name:
        raise RejectedError(f"the only model here is {model_name!r}", "not_found")
    if version not in (str(served_version), "latest"):
        raise RejectedError(
            f"only the newest version is served, now {served_version}: leave the version out", "not_found"
        )


def _compute_inference_response(
    context: ApiContext, body: bytes, *, name: str, version: str, json_length_header: str | None
) -> Response:
    view = context.node.require_view()
    _check_model_path(context.node, name, version, view.version)
    limits = context.reader.limits
    json_length = len(body) if json_length_header is None else _parse_json_length(json_length_header)
    inference_request = decode_json(body[:json_length], _REQUEST_DECODER.decode, limits)
    parameters = inference_request.parameters or RequestParameters()
    if not view.model.labels:
        raise RejectedError("the model has learned nothing yet", "conflict")
    rows = decode_tensor_rows(
        inference_request.inputs,
        body[json_length:],
        parameters.features,
        _get_column_kinds(view.model, view.aggregates),
        limits,
    )
    verdict, model_version = context.prediction_service.predict_rows(rows)
    tensors, binary_chunks = _encode_outputs(verdict, inference_request.outputs, parameters.binary_data_output)
    inference_response = InferenceResponse(name, str(model_version), tensors, inference_request.id)
    if all(tensor.binary_size is None for tensor in tensors):
        return create_json_response(inference_response)
    json_part = msgspec.json.encode(inference_response)
    return Response(
        b"".join([json_part, *binary_chunks]),
        media_type="application/octet-stream",
        headers={_JSON_LENGTH_HEADER: str(len(json_part))},
    )


def _parse_json_length(header: str) -> int:
    if not (header.isascii() and header.isdigit() and len(header) <= _MAX_JSON_LENGTH_DIGITS):
        raise RejectedError(f"the header {_JSON_LENGTH_HEADER} must be a number", "malformed")
    return int(header)


def _encode_outputs(
    verdict: Verdict, requested_outputs: list[RequestedOutput] | None, is_binary_by_default: bool
) -> tuple[list[Tensor], list[bytes]]:
    """Encode the requested outputs, by default all, and return the tensors and their binary data."""
    arrays = _build_output_arrays(verdict)
    is_binary_by_name = {}
    for output in requested_outputs or map(RequestedOutput, arrays):
        is_binary = output.parameters.binary_data if output.parameters else None
        is_binary_by_name[output.name] = is_binary_by_default if is_binary is None else is_binary
    unknown_names = is_binary_by_name.keys() - arrays.keys()
    if unknown_names:
        raise RejectedError(f"there is no output {min(unknown_names)!r}; there are {', '.join(arrays)}")
    outputs = [encode_output_tensor(name, arrays[name], is_binary) for name, is_binary in is_binary_by_name.items()]
    return [tensor for tensor, _ in outputs], [binary_data for _, binary_data in outputs]


@lru_cache(1)
def _get_column_kinds(model: LiquidClassifier, aggregates: WindowAggregates | None) -> dict[Hashable, str]:
    """Return the kinds of the columns that a client sends, with each column that has an encoder as "text"."""
    kinds = aggregates.select_input_kinds(model.kinds) if aggregates else model.kinds
    return kinds | dict.fromkeys(model.encoding.by_column, "text")


def _build_output_arrays(verdict: Verdict) -> dict[str, np.ndarray]:
    """Convert a verdict into one array per output. Labels become strings unless they have a single numeric type.

    Tensors have no null, so `abstained` marks the rows whose entry in `predictions` is a placeholder.
    """
    has_numeric_labels = set(map(type, verdict.labels)) in ({int}, {float}, {bool})
    label_dtype = np.array(verdict.labels, None if has_numeric_labels else object).dtype

    def convert_labels(labels: Sequence[Hashable]) -> np.ndarray:
        return np.array([str(label) for label in labels] if label_dtype.hasobject else labels, label_dtype)

    placeholder = _ABSTENTION_PLACEHOLDERS[label_dtype.kind]
    return {
        "predictions": convert_labels([placeholder if label is None else label for label in verdict.predictions]),
        "labels": convert_labels(verdict.labels),
        "probabilities": verdict.probabilities,
        "experts": verdict.experts,
        "novelty": verdict.novelty,
        "abstained": np.array([label is None for label in verdict.predictions], bool),
    }
