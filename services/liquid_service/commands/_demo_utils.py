"""Helpers shared by the demos."""

import time
from typing import Any

from liquid_service.client import call
from liquid_service.service import Service


def print_flushed(text: str) -> None:
    print(text, flush=True)


def wait_for_status(service: Service, **expected_fields: Any) -> Any:
    """Poll /status until it contains `expected_fields`, and return it. Raise the service's fatal error, if any."""
    while True:
        status = call(service.url, "/status")
        if expected_fields.items() <= status.items():
            return status
        if service.node.fatal_error:
            raise service.node.fatal_error
        time.sleep(0.05)
