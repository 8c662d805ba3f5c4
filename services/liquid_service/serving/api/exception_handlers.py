"""Convert exceptions into `{"error": "..."}` responses."""

import logging

from litestar import Request, Response
from litestar.exceptions import HTTPException
from litestar.types import ExceptionHandlersMap

from liquid_service.errors import FatalError, RejectedError, UnavailableError
from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.response_schemas import ErrorResponse
from liquid_stream import InputError

logger = logging.getLogger(__name__)

_STATUS_CODE_BY_REJECTION_CODE = {
    "malformed": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "timeout": 408,
    "conflict": 409,
    "limit": 413,
    "encoding": 415,
    "invalid": 422,
    "backlog": 429,
    "internal": 500,
    "overloaded": 503,
    "unavailable": 503,
}
_HEADERS_BY_STATUS_CODE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def _handle_rejection(request: Request, error: ValueError) -> Response[ErrorResponse]:
    rejection = RejectedError.from_error(error)
    status_code = _STATUS_CODE_BY_REJECTION_CODE[rejection.code]
    if request.method == "POST":
        get_context(request).node.monitor.record_rejection(rejection.code, "http")
    headers = _HEADERS_BY_STATUS_CODE.get(status_code)
    return Response(ErrorResponse(str(rejection)), status_code=status_code, headers=headers)


def _handle_unavailable(request: Request, error: Exception) -> Response[ErrorResponse]:
    return _handle_rejection(request, RejectedError(str(error), "unavailable"))


def _handle_http_exception(request: Request, error: HTTPException) -> Response[ErrorResponse]:
    """Handle an error that Litestar raised, such as an unknown path or method."""
    if error.status_code >= 500:
        return _handle_unexpected_exception(request, error)
    if "route_handler" not in request.scope:  # middleware runs only for requests that match a route
        get_context(request).node.monitor.record_request("other", error.status_code, 0)
    if error.status_code == 404:
        message = "there is no such path; see /docs"
    elif error.status_code == 405:
        allowed_methods = (error.headers or {}).get("allow", "").split(", ")
        message = f"this path takes {', '.join(sorted(allowed_methods))}"
    else:
        message = error.detail
    return Response(ErrorResponse(message), status_code=error.status_code, headers=error.headers)


def _handle_unexpected_exception(request: Request, error: Exception) -> Response[ErrorResponse]:
    logger.error("A request to %s failed", request.scope.get("path_template"), exc_info=error)
    return Response(ErrorResponse("an internal error, which is in the service's log"), status_code=500)


EXCEPTION_HANDLERS: ExceptionHandlersMap = {
    RejectedError: _handle_rejection,
    InputError: _handle_rejection,
    UnavailableError: _handle_unavailable,
    FatalError: _handle_unavailable,
    HTTPException: _handle_http_exception,
    Exception: _handle_unexpected_exception,
}
