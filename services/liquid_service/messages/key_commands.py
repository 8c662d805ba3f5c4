"""Encode and decode the log's messages that replace or delete the model of one key."""

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.message_types import KeyCommand

_PREFIX = b"liquid-key-command\n"
"""No JSON or Arrow message begins with it, so POST /learn never accepts a command."""


def is_key_command(value: bytes) -> bool:
    return value.startswith(_PREFIX)


def encode_key_command(command: KeyCommand) -> bytes:
    return _PREFIX + msgspec.msgpack.encode(command)


def decode_key_command(value: bytes) -> KeyCommand:
    try:
        return msgspec.msgpack.decode(value.removeprefix(_PREFIX), type=KeyCommand)
    except ValueError as error:
        raise RejectedError(f"the key command cannot be read: {error}", "malformed") from None
