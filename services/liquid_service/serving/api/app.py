"""Assemble the Litestar application."""

import time
from importlib.metadata import version

from litestar import Litestar, Router
from litestar.datastructures import State
from litestar.middleware import ASGIMiddleware
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from liquid_service.monitoring import Monitor
from liquid_service.node import Node
from liquid_service.serving.api.admin_routes import AdminController
from liquid_service.serving.api.admission import AdmissionMiddleware
from liquid_service.serving.api.context import ApiContext
from liquid_service.serving.api.docs import API_DESCRIPTION, DocumentationController
from liquid_service.serving.api.exception_handlers import EXCEPTION_HANDLERS
from liquid_service.serving.api.key_routes import KeyController
from liquid_service.serving.api.model_routes import ModelController
from liquid_service.serving.api.open_inference_routes import OpenInferenceController
from liquid_service.serving.api.promotion_routes import PromotionController


def create_app(node: Node) -> Litestar:
    """Create the ASGI application that serves `node`.

    A request passes through the admission middleware, the metrics middleware, its route's guard and its handler.
    """
    context = ApiContext(node)
    bearer_scheme = SecurityScheme("http", scheme="bearer")
    openapi_config = OpenAPIConfig(
        title="liquid-stream",
        version=version("liquid-stream"),
        description=API_DESCRIPTION,
        components=Components(security_schemes={"predict": bearer_scheme, "teach": bearer_scheme}),
        # Litestar's documentation routes cannot be disabled. The public ones are in DocumentationController.
        path="/.litestar",
        render_plugins=[JsonRenderPlugin()],
    )
    # The Open Inference Protocol describes one set of inputs and labels, which the keys do not have.
    model_controller = KeyController if node.settings.key_field else OpenInferenceController
    # Where a promotion is impossible, these routes are undocumented and respond with the reason.
    promotion_router = Router("/", route_handlers=[PromotionController], include_in_schema=node.settings.is_comparable)
    return Litestar(
        route_handlers=[ModelController, AdminController, model_controller, promotion_router, DocumentationController],
        middleware=[AdmissionMiddleware(node.settings, context.reader.limits), RequestMetricsMiddleware(node.monitor)],
        exception_handlers=EXCEPTION_HANDLERS,
        state=State({"context": context}),
        request_max_body_size=None,  # enforced by AdmissionMiddleware
        openapi_config=openapi_config,
        logging_config=None,
    )


class RequestMetricsMiddleware(ASGIMiddleware):
    """Record the route template, status code and duration of each routed request."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def handle(self, scope: Scope, receive: Receive, send: Send, next_app: ASGIApp) -> None:
        start_time = time.perf_counter()
        status_code = 500

        async def capture_status_code(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
            await send(message)

        await next_app(scope, receive, capture_status_code)
        self._monitor.record_request(scope["path_template"], status_code, time.perf_counter() - start_time)
