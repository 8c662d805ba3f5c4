"""The OpenAPI document and Swagger UI. The assets are served locally, so /docs makes no external request."""

from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from typing import Any

import msgspec
from litestar import Controller, Litestar, Request, get

from liquid_service.serving.api.context import get_context
from liquid_service.serving.api.handlers import ApiRoute

API_DESCRIPTION = """\
For a first prediction, open `POST /learn` and press **Execute**, then do the same with `POST /predict`.
The examples of `/learn`, `/predict` and `/label` train the running model, so do not run them in production.
Those of a rollback or a deletion are refused until you enter a snapshot or a key.

If the service has tokens, enter them under **Authorize**. A client sends one as `Authorization: Bearer TOKEN`.
An error is `{"error": "..."}` and names its cause. Retry only after a 429 or a 503.
The bodies of `/learn` and `/predict` may also be Arrow IPC, or one image.
"""
_SWAGGER_HTML = b"""<!doctype html><html lang="en"><meta charset="utf-8"><title>liquid-stream API</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css"><div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script><script src="docs/start.js"></script></html>"""
_SWAGGER_INIT_SCRIPT = b"""SwaggerUIBundle({url: "openapi.json", dom_id: "#api", tryItOutEnabled: true,
validatorUrl: null, defaultModelsExpandDepth: -1})"""
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


class DocumentationController(Controller):
    include_in_schema = False
    response_headers = _SECURITY_HEADERS

    _encoded_document: bytes | None = None

    @get("/openapi.json", media_type="application/json; charset=utf-8")
    async def get_openapi_document(self, request: Request) -> bytes:
        if self._encoded_document is None:
            document = _build_openapi_document(request.app, get_context(request).node.settings.model_name)
            # Litestar writes a union as oneOf, which no integer satisfies if the union also has a number.
            self._encoded_document = msgspec.json.encode(document).replace(b'"oneOf":', b'"anyOf":')
        return self._encoded_document

    @get("/docs", media_type="text/html")
    async def get_swagger_page(self) -> bytes:
        return _SWAGGER_HTML

    @get("/docs/start.js", media_type="text/javascript")
    async def get_swagger_init_script(self) -> bytes:
        return _SWAGGER_INIT_SCRIPT

    @get("/docs/swagger-ui-bundle.js", media_type="text/javascript")
    async def get_swagger_bundle(self) -> bytes:
        return _read_swagger_asset("swagger-ui-bundle.js")

    @get("/docs/swagger-ui.css", media_type="text/css")
    async def get_swagger_stylesheet(self) -> bytes:
        return _read_swagger_asset("swagger-ui.css")


@cache
def _read_swagger_asset(file_name: str) -> bytes:
    return distribution("swagger-ui-py").locate_file(f"swagger_ui/static/{file_name}").read_bytes()


def _build_openapi_document(app: Litestar, model_name: str) -> dict[str, Any]:
    """Add operation ids, request bodies and examples to Litestar's document, and omit the HEAD operations."""
    document = app.openapi_schema.to_schema()
    path_examples = {"name": model_name, "version": "latest"}
    response_examples = msgspec.json.decode(files().joinpath("response_examples.json").read_bytes())
    path_items = {}
    for path, handler in _list_documented_routes(app):
        method = "post" if "POST" in handler.http_methods else "get"
        operation = document["paths"][path][method]
        operation["operationId"] = handler.handler_name + ("_by_version" if "{version}" in path else "")
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "path":
                example = path_examples[parameter["name"]]
                parameter["example"] = example
                parameter["schema"]["examples"] = [example]
        if handler.opt["request_type"]:
            (schema,), components = msgspec.json.schema_components(
                [handler.opt["request_type"]], ref_template="#/components/schemas/{name}"
            )
            schema["examples"] = [handler.opt["request_example"]]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
            document["components"]["schemas"].update(components)
        _add_response_examples(operation, handler.handler_name, response_examples)
        path_items[path] = {method: operation}
    return document | {"paths": path_items}


def _add_response_examples(operation: dict[str, Any], handler_name: str, examples: dict[str, Any]) -> None:
    """Add the recorded responses, without which Swagger UI invents one from the schema.

    The key of one in `examples` is "HANDLER STATUS" or, for an error that any route can return, the status code.
    """
    for status_code, response in operation["responses"].items():
        if example := examples.get(f"{handler_name} {status_code}") or examples.get(status_code):
            for media_type in response["content"].values():
                media_type["example"] = example


def _list_documented_routes(app: Litestar) -> list[tuple[str, ApiRoute]]:
    """List the paths and their handlers in definition order. Litestar sorts a controller's handlers by name."""
    routes = [
        (route.path_format, handler)
        for route in app.routes
        for handler in getattr(route, "route_handlers", ())
        if isinstance(handler, ApiRoute) and handler.resolve_include_in_schema()
    ]
    controller_tags = [handler.resolve_tags() for _, handler in routes]

    def get_sort_key(route: tuple[str, ApiRoute]) -> tuple[int, int, str]:
        path, handler = route
        return controller_tags.index(handler.resolve_tags()), handler.fn.__code__.co_firstlineno, path

    return sorted(routes, key=get_sort_key)
