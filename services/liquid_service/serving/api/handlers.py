"""The route decorator, the authorization guard and the helpers that the controllers have in common."""

import inspect
from typing import Any, Literal, Self

import msgspec
from litestar import MediaType, Request, Response
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler, HTTPRouteHandler
from litestar.openapi import ResponseSpec
from litestar.types import AnyCallable, Method

from liquid_service.errors import RejectedError
from liquid_service.serving.api.auth import TOKEN_NAMES_BY_ACCESS_LEVEL, AccessLevel
from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.response_schemas import ErrorResponse

ANY_MEDIA_TYPE = "*/*"
"""The documented media type of a route that sets the content type of each response itself."""

_ERROR_DESCRIPTIONS = {
    400: "The body or a parameter is malformed.",
    401: "The token is missing or invalid.",
    403: "The endpoint is disabled, or the request is cross-origin.",
    404: "There is no such model, version or snapshot.",
    409: "The request conflicts with the current state of this process.",
    413: "The request exceeds a limit.",
    422: "A field is invalid.",
    429: "The trainer's backlog is full. Retry.",
    503: "The service is overloaded or not ready, or the log is unavailable. Retry.",
}
_GET_ERROR_STATUS_CODES = (400, 401, 403, 404, 409, 503)


async def authorize_request(connection: ASGIConnection, route_handler: BaseRouteHandler) -> None:
    """Guard a route: raise `RejectedError` unless the request has the route's access level."""
    scope: Any = connection.scope
    authorizer = get_context(connection).authorizer
    authorizer.check_access(route_handler.opt["access_level"], scope["method"], dict(scope["headers"]))


class ApiRoute(HTTPRouteHandler):
    """A Litestar route decorator that adds the guard and the OpenAPI metadata.

    The first paragraph of the handler's docstring is the operation's summary, and the rest is its description.

    Parameters
    ----------
    method
        The HTTP method. A GET route also accepts HEAD.
    path
        One or more path templates.
    access_level
        The access level that the guard requires.
    request_type, request_example
        The type of a JSON body and a valid example, for the OpenAPI document only. Handlers take no `data` parameter,
        because the message reader decodes the body, which may also be Arrow or an image.
    media_type
        The media type of a successful response.
    unavailable_type
        The type of the body of a 503 response.
    """

    def __init__(
        self,
        method: Literal["GET", "POST"],
        path: str | list[str],
        *,
        access_level: AccessLevel,
        request_type: type | None = None,
        request_example: dict[str, Any] | None = None,
        media_type: str = MediaType.JSON,
        unavailable_type: type = ErrorResponse,
    ) -> None:
        http_methods: list[Method] = ["GET", "HEAD"] if method == "GET" else ["POST"]
        error_status_codes = _GET_ERROR_STATUS_CODES if method == "GET" else tuple(_ERROR_DESCRIPTIONS)
        error_responses = {
            status_code: ResponseSpec(
                unavailable_type if status_code == 503 else ErrorResponse,
                description=_ERROR_DESCRIPTIONS[status_code],
                generate_examples=False,
            )
            for status_code in error_status_codes
        }
        super().__init__(
            path,
            http_method=http_methods,
            status_code=200,
            media_type=media_type,
            guards=[authorize_request],
            opt={"access_level": access_level, "request_type": request_type, "request_example": request_example},
            security=[{token_name: []} for token_name in TOKEN_NAMES_BY_ACCESS_LEVEL[access_level]],
            responses=error_responses,
        )

    def __call__(self, fn: AnyCallable) -> Self:
        self.summary, _, self.description = (inspect.getdoc(fn) or "").partition("\n\n")
        super().__call__(fn)
        return self

    async def authorize_connection(self, connection: ASGIConnection) -> None:
        """Run the guards. Unlike the base class, do not copy the route handler on every request."""
        for guard in self.resolve_guards():
            await guard(connection, self)  # type: ignore[misc]


async def read_body(request: Request) -> bytes:
    """Read the whole request body.

    `Request.body` would cache it in the ASGI scope, which an idle keep-alive connection keeps in memory.
    """
    return b"".join([chunk async for chunk in request.stream() if chunk])


async def read_json_body[T](request: Request, body_type: type[T]) -> T:
    """Decode the request body as `body_type`, or raise `RejectedError`."""
    body = await read_body(request)
    try:
        return msgspec.json.decode(body, type=body_type)
    except ValueError as error:
        raise RejectedError(str(error)) from None


def create_json_response(value: Any) -> Response[Any]:
    """Encode `value` on the calling thread. Litestar would encode it on the event loop."""
    return Response(msgspec.json.encode(value), media_type=MediaType.JSON)
