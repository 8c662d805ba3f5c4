"""The service's exceptions, classified by how the service handles them."""

from typing import Literal, Self

NEW_MODEL_HINT = "To train a new model, choose a new --state-dir and, on Kafka, a new --name"
_MAX_REASON_LENGTH = 1000

RejectionCode = Literal[
    "malformed",
    "invalid",
    "limit",
    "key_reused",
    "unauthorized",
    "forbidden",
    "not_found",
    "timeout",
    "conflict",
    "encoding",
    "backlog",
    "overloaded",
    "unavailable",
    "internal",
]


class RejectedError(ValueError):
    """A request is rejected, or a message is dead-lettered. `code` is from a fixed set, so it can label a metric."""

    def __init__(self, reason: str, code: RejectionCode = "invalid") -> None:
        # The reason may quote the sender's text, and is written to logs, Kafka headers and database tables.
        super().__init__(reason[:_MAX_REASON_LENGTH].encode(errors="backslashreplace").decode())
        self.code = code

    @classmethod
    def from_error(cls, error: ValueError) -> Self:
        """Convert a validation error of the library to a rejection. A `RejectedError` is returned unchanged."""
        from liquid_stream import LimitError

        if isinstance(error, cls):
            return error
        return cls(str(error), "limit" if isinstance(error, LimitError) else "invalid")

    @classmethod
    def from_unexpected(cls, error: Exception) -> Self:
        """Create the rejection for an input that caused an unexpected exception in the service."""
        return cls(f"processing failed unexpectedly with {error!r}", "internal")


class UnavailableError(OSError):
    """The broker or the disk is temporarily unavailable. The same call may succeed later."""


class FatalError(ValueError):
    """Continuing would lose or corrupt data. The service stops, and the message states the remedy."""


class LeaseLostError(Exception):
    """This trainer may no longer be the leader, so it must release its lease."""
