"""Read the key that selects a row's model."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from liquid_stream import InputError
from liquid_stream.keyed import normalize_key
from liquid_stream.parsing.rows_builder import flatten_row

KEY_HASH_BYTES = 8


class RowKeyReader:
    """Reads the column `key_column`, which may be the dotted path of a nested field."""

    def __init__(self, key_column: str, excluded_columns: set[str]) -> None:
        self.key_column = key_column
        self._excluded_columns = excluded_columns

    def read_key(self, features: dict[str, Any]) -> str:
        """Raise `InputError` if the row has no valid key."""
        row = features if self.key_column in features else flatten_row(features)
        try:
            return normalize_key(row.get(self.key_column))
        except InputError as error:
            raise InputError(f"{error} (key_field is {self.key_column!r})") from None

    def find_key(self, features: dict[str, Any]) -> str | None:
        """Return None if the row has no valid key."""
        try:
            return self.read_key(features)
        except InputError:
            return None

    def group_rows(self, rows: Sequence[dict[str, Any]]) -> dict[str, list[int]]:
        """Return the row indices of each key. Raise `InputError` if a row has no valid key."""
        indices_by_key: dict[str, list[int]] = {}
        for row_index, row in enumerate(rows):
            try:
                indices_by_key.setdefault(self.read_key(row), []).append(row_index)
            except InputError as error:
                raise InputError(f"in row {row_index}: {error}") from None
        return indices_by_key

    def drop_excluded_columns(self, features: dict[str, Any]) -> dict[str, Any]:
        """Return the row without its id and its label. The key remains."""
        if not self._excluded_columns:
            return features
        return {name: value for name, value in flatten_row(features).items() if name not in self._excluded_columns}


def hash_key(key: str) -> bytes:
    return blake2b(key.encode(errors="surrogatepass"), digest_size=KEY_HASH_BYTES).digest()


def decode_json_rows(json_rows: Sequence[Any]) -> list[dict[str, Any]]:
    """Convert the result of a message's `get_json_rows`, which may hold raw JSON, to dicts."""
    return msgspec.json.decode(msgspec.json.encode(json_rows), type=list[dict[str, Any]])
