"""Check a saved position against the log, and adjust it to the offsets that exist."""

from liquid_service.log import LeaderLease, Offsets, parse_partition_key
from liquid_service.state.log_state import LogState, is_same_topic


def describe_log_gap(state: LogState, lease: LeaderLease, offset_ranges: dict[str, range]) -> str | None:
    """Return the reason why reading cannot resume at `state.offsets`, or None if it can."""
    if recreated_topics := find_recreated_topics(state, lease):
        topic = recreated_topics[0]
        subject = "the log" if topic == lease.topic else f"the topic {topic}"
        return f"{subject} was re-created or replaced"
    for key, offset in _get_start_offsets(state, lease, offset_ranges).items():
        retained = offset_ranges[key]
        topic, partition = parse_partition_key(key, lease.topic)
        location = f"partition {partition} of {topic}"
        if offset < retained.start:
            return f"offsets {offset} to {retained.start - 1} of {location} were deleted, by retention or manually"
        if offset > retained.stop:
            return f"{location} ends at offset {retained.stop}, but the snapshot has read up to {offset}"
    return None


def find_recreated_topics(state: LogState, lease: LeaderLease) -> list[str]:
    """Return the topics whose id has changed."""
    saved_ids = state.topic_ids | {lease.topic: state.log_id}
    current_ids = lease.topic_ids | {lease.topic: lease.log_id}
    return [topic for topic, topic_id in current_ids.items() if not is_same_topic(saved_ids.get(topic, ""), topic_id)]


def _get_start_offsets(state: LogState, lease: LeaderLease, offset_ranges: dict[str, range]) -> Offsets:
    """Return the saved offsets. A new topic starts at its earliest offsets, a new partition of a known topic at 0."""
    known_topics = {parse_partition_key(key, lease.topic)[0] for key in state.offsets}
    start_offsets = {}
    for key, retained in offset_ranges.items():
        topic, _ = parse_partition_key(key, lease.topic)
        start_offsets[key] = state.offsets.get(key, 0 if topic in known_topics else retained.start)
    return start_offsets


def clamp_offsets_to_log(state: LogState, lease: LeaderLease, offset_ranges: dict[str, range]) -> None:
    """Move `state.offsets` into `offset_ranges`, and store the current topic ids in `state`."""
    recreated_topics = find_recreated_topics(state, lease)
    stale_keys = {key for key in state.offsets if parse_partition_key(key, lease.topic)[0] in recreated_topics}
    for values in state.offsets, state.skip_until, state.publish_from:
        for key in stale_keys:
            values.pop(key, None)
    state.published_ahead = {(key, offset) for key, offset in state.published_ahead if key not in stale_keys}
    start_offsets = _get_start_offsets(state, lease, offset_ranges)
    for key, retained in offset_ranges.items():
        state.offsets[key] = min(max(start_offsets[key], retained.start), retained.stop)
        if key in state.publish_from:
            state.publish_from[key] = min(state.publish_from[key], retained.stop)
    state.topic = lease.topic
    state.log_id = lease.log_id
    state.topic_ids = state.topic_ids | lease.topic_ids
