"""Event time that a few wrong timestamps cannot move."""

import msgspec

LAG_RECORDS = 4
"""The watermark is the time of the record this many before the newest. As many wrong timestamps have no effect."""


class Watermark(msgspec.Struct):
    """A running median of the records' timestamps that never decreases. Times are in seconds since 1970."""

    time: float = 0.0
    recent_timestamps: list[float] = []

    def observe_record(self, timestamp: float) -> None:
        """Update with the next record's timestamp, which is 0 if unknown."""
        timestamps = self.recent_timestamps
        timestamps.append(timestamp)
        del timestamps[: -2 * LAG_RECORDS - 1]
        if len(timestamps) > LAG_RECORDS:
            self.time = max(self.time, sorted(timestamps)[(len(timestamps) - 1) // 2])
