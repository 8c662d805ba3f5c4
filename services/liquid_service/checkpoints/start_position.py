"""Resolve the setting `start_at` to offsets."""

import time
from datetime import datetime

from liquid_service.errors import FatalError
from liquid_service.log import LeaderLease, parse_partition_key
from liquid_service.settings import Settings
from liquid_service.state.log_state import LogState


def apply_start_position(
    log: LogState, settings: Settings, lease: LeaderLease, offset_ranges: dict[str, range]
) -> None:
    """Set the offsets and the minimum timestamps of `log`. Raise `FatalError` if a position does not exist."""
    positions = _assign_positions(settings, lease.topic, offset_ranges)
    for key, position in positions.items():
        if position == "earliest":
            log.offsets[key] = offset_ranges[key].start
        elif position == "latest":
            log.offsets[key] = offset_ranges[key].stop
        elif position.isdigit():
            log.offsets[key] = _check_offset(int(position), offset_ranges[key], _describe_partition(key, lease.topic))
        else:
            log.min_timestamps[key] = datetime.fromisoformat(position).timestamp()
    for timestamp in set(log.min_timestamps.values()):
        if timestamp > time.time():
            raise FatalError("start_at has a time in the future. To learn only new records, use latest")
        offsets = lease.find_offsets(timestamp)
        for key in (key for key, min_timestamp in log.min_timestamps.items() if min_timestamp == timestamp):
            retained = offset_ranges[key]
            offset = log.offsets[key] = min(offsets.get(key, retained.stop), retained.stop)
            if offset == retained.start > 0 and not settings.accept_lost_data:
                raise FatalError(
                    f"start_at is {positions[key]}, but {_describe_partition(key, lease.topic)} has no record that "
                    f"old, and its offsets before {offset} were deleted. To continue without any records in between, "
                    "start once with --accept-lost-data"
                )


def _assign_positions(settings: Settings, log_topic: str, offset_ranges: dict[str, range]) -> dict[str, str]:
    """Return the most specific position for each partition key: the partition's, the topic's or the default one."""
    start_at = settings.start_at
    unused_partitions = {target for target in start_at if ":" in target}
    topics_with_offsets = {target.partition(":")[0] for target in unused_partitions}
    positions = {}
    for key in offset_ranges:
        topic, partition = parse_partition_key(key, log_topic)
        if settings.label_field and topic == log_topic:  # it has only the messages that this service accepted
            continue
        target = f"{topic}:{partition}"
        unused_partitions.discard(target)
        position = start_at.get(target) or start_at.get(topic) or start_at.get("")
        if position is None and topic in topics_with_offsets:
            raise FatalError(f"start_at has offsets for the topic {topic}, but none for {target}")
        positions[key] = position or "earliest"
    if unused_partitions:
        raise FatalError(f"start_at names the partition {min(unused_partitions)}, which does not exist")
    return positions


def _check_offset(offset: int, retained: range, partition_name: str) -> int:
    if not retained.start <= offset <= retained.stop:
        raise FatalError(
            f"start_at has the offset {offset} for {partition_name}, which is outside {retained.start} to "
            f"{retained.stop}"
        )
    return offset


def _describe_partition(partition_key: str, log_topic: str) -> str:
    topic, partition = parse_partition_key(partition_key, log_topic)
    return f"partition {partition} of {topic}"
