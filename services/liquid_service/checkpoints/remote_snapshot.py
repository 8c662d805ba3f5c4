"""Read the newest snapshot of any model from Kafka."""

from liquid_service.errors import UnavailableError
from liquid_service.log.blob_store import MemoryBlobStore
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.state.trainer_state import parse_snapshot_metadata
from liquid_stream import SnapshotError


def fetch_snapshot(log: KafkaLog, model_name: str, blobs: MemoryBlobStore | None) -> bytes:
    """Return the newest snapshot that is undamaged and, if `blobs` is given, whose blobs were all read into it."""
    for data in log.read_snapshots(model_name, blobs):
        try:
            digests = parse_snapshot_metadata(data).blob_digests
        except SnapshotError:
            continue
        if blobs is None or all(map(blobs.has_blob, digests)):
            return data
    raise UnavailableError(f"the model {model_name} has no complete snapshot on Kafka yet")
