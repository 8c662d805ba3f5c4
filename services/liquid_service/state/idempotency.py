"""Detect retried messages by their idempotency keys."""

from collections import OrderedDict
from hashlib import blake2b

from crc32c import crc32c

from liquid_service.errors import RejectedError

_KEY_BYTES = 12
_CHECKSUM_BYTES = 4
_ENTRY_BYTES = _KEY_BYTES + _CHECKSUM_BYTES


class IdempotencyKeyCache:
    """The digests of the newest `max_keys` keys, each with a checksum of its message. `data` is from `to_bytes`."""

    def __init__(self, max_keys: int, data: bytes = b"") -> None:
        self._max_keys = max_keys
        entries = (data[start : start + _ENTRY_BYTES] for start in range(0, len(data), _ENTRY_BYTES))
        self._entries = OrderedDict((entry[:_KEY_BYTES], entry) for entry in entries)

    def is_retry(self, key: bytes, body: bytes) -> bool:
        """Return whether `key` is known. Raise `RejectedError` if its `body` differs, so that the loss is reported."""
        entry = _encode_entry(key, body)
        stored_entry = self._entries.get(entry[:_KEY_BYTES])
        if stored_entry not in (None, entry):
            raise RejectedError("its idempotency key was already used for a different message", "key_reused")
        return stored_entry is not None

    def add_key(self, key: bytes, body: bytes) -> None:
        entry = _encode_entry(key, body)
        self._entries[entry[:_KEY_BYTES]] = entry
        while len(self._entries) > self._max_keys:
            self._entries.popitem(last=False)

    def to_bytes(self) -> bytes:
        return b"".join(self._entries.values())


def _encode_entry(key: bytes, body: bytes) -> bytes:
    return blake2b(key, digest_size=_KEY_BYTES).digest() + crc32c(body).to_bytes(_CHECKSUM_BYTES)
