"""The routes /learn, /predict and /label."""

import urllib.parse
from typing import Annotated

import msgspec
from litestar import Controller, Request, Response
from litestar.params import HeaderParameter

from liquid_service.errors import RejectedError
from liquid_service.messages import LateLabels, TrainingBatch, schemas
from liquid_service.serving.api.context import ApiContext, get_context
from liquid_service.serving.api.handlers import ApiRoute, create_json_response, read_body
from liquid_service.serving.api.response_schemas import AcceptedResponse
from liquid_stream.encoders.images import is_image

_MAX_IDEMPOTENCY_KEY_BYTES = 256
_LEARN_EXAMPLE = {"X": [{"temp": 24, "sky": "clear"}, {"temp": 9, "sky": "grey"}], "y": ["dry", "rain"]}
_PREDICT_EXAMPLE = {"X": [{"temp": 11, "sky": "grey"}], "ids": ["monday"], "reasons": 3}
_LABEL_EXAMPLE = {"ids": ["monday"], "y": ["rain"]}

IdempotencyKey = Annotated[
    str | None, HeaderParameter(name="Idempotency-Key", description="Makes a retry safe.", required=False)
]


class ModelController(Controller):
    tags = ("Learn and predict",)

    @ApiRoute("POST", "/learn", access_level="teach", request_type=schemas.LabelledRows, request_example=_LEARN_EXAMPLE)
    async def learn_rows(self, request: Request, idempotency_key: IdempotencyKey = None) -> AcceptedResponse:
        """Learn labelled rows. Responds once they are durable in the log.

        A retry with the same Idempotency-Key header is learned once.
        """
        return await _submit_training_message(request, idempotency_key)

    @ApiRoute(
        "POST",
        "/predict",
        access_level="predict",
        request_type=schemas.PredictRequest,
        request_example=_PREDICT_EXAMPLE,
    )
    async def predict_rows(self, request: Request) -> Response[schemas.PredictResponse]:
        """Predict rows. With `ids`, the rows are also appended to the log, to be joined with labels from /label."""
        context = get_context(request)
        body = _convert_image_body(request, await read_body(request))
        response, served_rows_message = await context.process_body(_compute_prediction, body)
        if served_rows_message:
            await context.append_to_log(served_rows_message)
        return response

    @ApiRoute("POST", "/label", access_level="teach", request_type=schemas.LabelledIds, request_example=_LABEL_EXAMPLE)
    async def label_rows(self, request: Request, idempotency_key: IdempotencyKey = None) -> AcceptedResponse:
        """Label rows that were predicted with `ids`. Responds once the labels are durable in the log."""
        return await _submit_training_message(request, idempotency_key)


def _convert_image_body(request: Request, body: bytes) -> bytes:
    """Convert an image into a one-row JSON message, with `y` or `ids` from the query. Return any other body as is."""
    if not is_image(body):
        return body
    encoders = get_context(request).node.require_view().model.encoding.by_column
    image_columns = [column for column, encoder in encoders.items() if encoder.backbone.input_type == "image"]
    if len(image_columns) != 1:
        raise RejectedError("a body can be an image only if exactly one column has an image encoder: see --encoder")
    query = dict(urllib.parse.parse_qsl(request.scope["query_string"].decode(errors="replace")))
    return msgspec.json.encode(query | {"x": {image_columns[0]: body}})


def _compute_prediction(context: ApiContext, body: bytes) -> tuple[Response[schemas.PredictResponse], bytes | None]:
    predict_request = context.reader.read_predict_request(body)
    predict_response, served_rows_message = context.prediction_service.handle_request(predict_request)
    return create_json_response(predict_response), served_rows_message


async def _submit_training_message(request: Request, idempotency_key: str | None) -> AcceptedResponse:
    context = get_context(request)
    body = await read_body(request)
    key_bytes = None if idempotency_key is None else idempotency_key.encode("latin-1")
    if key_bytes and len(key_bytes) > _MAX_IDEMPOTENCY_KEY_BYTES:
        raise RejectedError(f"the header Idempotency-Key is over {_MAX_IDEMPOTENCY_KEY_BYTES} bytes")
    body = _convert_image_body(request, body)
    row_count = await context.process_body(_validate_training_message, body)
    partition, offset = await context.append_to_log(body, key_bytes)
    return AcceptedResponse(row_count, partition, offset)


def _validate_training_message(context: ApiContext, body: bytes) -> int:
    """Check the message against the served model, if one is loaded, and return its number of labels."""
    message = context.reader.read_message(body)
    if not isinstance(message, TrainingBatch | LateLabels):
        raise RejectedError('the field "y" is missing: learning needs a label for each row')
    context.prediction_service.check_training_message(message)
    return len(message.y)
