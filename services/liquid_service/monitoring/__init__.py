"""Prometheus metrics and the live page."""

from liquid_service.monitoring.monitor import Monitor
from liquid_service.monitoring.node_status import NodeStatus
from liquid_service.monitoring.page import LIVE_PAGE_HEADERS, LIVE_PAGE_HTML

__all__ = ["LIVE_PAGE_HEADERS", "LIVE_PAGE_HTML", "Monitor", "NodeStatus"]
