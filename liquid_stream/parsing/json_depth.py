"""The limit on how deeply JSON may nest. It is checked on the text, so no parser's recursion limit plays a part."""

import numpy as np

from ..errors import LimitError

MAX_JSON_DEPTH = 128
"""Far above the depth that a model reads, and far below the depth at which a recursive parser or encoder fails."""
JSON_DEPTH_MESSAGE = f"the JSON is nested too deeply: the limit is {MAX_JSON_DEPTH} levels"


def check_json_depth(text: bytes) -> None:
    """Raise LimitError if arrays and objects nest more than `MAX_JSON_DEPTH` deep. The syntax is not validated."""
    if len(text) <= MAX_JSON_DEPTH or (len(text) < 8192 and text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH):
        return
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(text, np.uint8)
    as_braces = characters | 0x20  # maps "[" to "{" and "]" to "}"
    is_opening = as_braces == ord("{")
    if np.count_nonzero(is_opening) <= MAX_JSON_DEPTH:
        return
    bracket_positions = np.flatnonzero(is_opening | (as_braces == ord("}")))
    is_in_string = np.logical_xor.accumulate(
        np.logical_xor.reduceat(characters == ord('"'), np.append(0, bracket_positions))[:-1]
    )
    depth_changes = np.where(is_opening[bracket_positions[~is_in_string]], np.int8(1), np.int8(-1))
    if depth_changes.cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise LimitError(JSON_DEPTH_MESSAGE)
