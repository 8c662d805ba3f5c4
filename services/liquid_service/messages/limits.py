"""The size limits of one message."""

from typing import NamedTuple

from liquid_service.errors import RejectedError


class MessageLimits(NamedTuple):
    max_bytes: int
    max_rows: int
    max_features: int

    def check_size(self, byte_count: int, description: str = "the message") -> None:
        if byte_count > self.max_bytes:
            raise RejectedError(
                f"{description} is over max_body_bytes ({self.max_bytes}): send fewer rows at a time", "limit"
            )

    def check_shape(self, row_count: int, feature_count: int) -> None:
        if row_count > self.max_rows:
            raise RejectedError(f"the message has over max_rows ({self.max_rows}) rows: send fewer at a time", "limit")
        if feature_count > self.max_features:
            raise RejectedError(f"the message has over max_features ({self.max_features}) features", "limit")
        self.check_size(row_count * feature_count, "the number of values")
