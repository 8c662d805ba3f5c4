"""A node behind an HTTP server."""

import logging
import socket
import threading
from functools import partial
from typing import Self

import uvicorn

from liquid_service.log.kafka.log import KafkaLog
from liquid_service.node import Node
from liquid_service.published_node import PublishedModelNode
from liquid_service.serving.api.app import create_app
from liquid_service.serving.api.http_protocol import BoundedHttpProtocol
from liquid_service.serving.topic_predictor import TopicPredictor
from liquid_service.settings import Settings

logger = logging.getLogger(__name__)


class Service:
    """Runs the service on background threads. Entering the context starts it, and exiting checkpoints and stops it."""

    def __init__(self, settings: Settings) -> None:
        self.node = PublishedModelNode(settings) if settings.models_from else Node(settings)
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            self._socket = socket.create_server((settings.host, settings.port), family=family, backlog=1024)
        except OSError as error:
            self.node.close()
            raise OSError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            create_app(self.node),
            http=BoundedHttpProtocol,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # above a load balancer's idle timeout, so that it never reuses a closing connection
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self._http_thread = threading.Thread(target=self._server.run, args=([self._socket],), name="http", daemon=True)

    def __enter__(self) -> Self:
        node = self.node
        self._http_thread.start()
        node.start()
        if node.settings.predict_topic and isinstance(node.log, KafkaLog):
            node.start_thread("topic-predictor", partial(TopicPredictor(node, node.log).run, node.stop_event))
        logger.info("Serving on %s", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._http_thread.join()
        self.node.close()
