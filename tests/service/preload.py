"""Imported once by the fork server, so that each `ForkedCommand` starts with the service and its kernels loaded."""

import liquid_service.client
import liquid_service.service  # noqa: F401
from liquid_stream import warm_up

warm_up()
