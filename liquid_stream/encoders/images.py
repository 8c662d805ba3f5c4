"""Decode images to upright RGB. A string is always read as base64, never as a path or a URL.

Error messages here have no subject: the caller prefixes the column and the row.
"""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError, LimitError
from ..numerics.arrays import Array

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 100
"""The limit on the long side over the short side. Resizing by the short side would make a thin image very large."""
_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1)
"""The value of a white pixel in a unit-range image and at the common bit depths."""
_FLOAT_RANGE = (-0.25, 2)
"""The accepted range of float pixels relative to the white level. Interpolation and augmentation overshoot 0 to 1."""
_FORMATS = ("JPEG", "PNG", "WEBP")
_NOT_AN_IMAGE_MESSAGE = "is not an image: send PNG, JPEG or WebP as bytes or base64, a PIL image or an array"


def is_image(data: bytes) -> bool:
    """Return whether `data` starts with the signature of PNG, JPEG or WebP."""
    return data.startswith((b"\x89PNG", b"\xff\xd8\xff")) or (data[:4] == b"RIFF" and data[8:12] == b"WEBP")


def extract_image_data(value: Any) -> Any:
    """Return the bytes of a base64 string, a data URL or a buffer. Return any other value unchanged."""
    if isinstance(value, str):
        text = value.partition(",")[2] if value.startswith("data:") else value
        try:
            return base64.b64decode(text + "==", altchars=b"-_")
        except ValueError:
            raise InputError(_NOT_AN_IMAGE_MESSAGE) from None
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def decode_image(value: Any) -> Image.Image:
    """Convert a result of `extract_image_data` to an RGB image. Transparent pixels are composited on white."""
    try:
        image = _open_image(value)
        if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # PIL's own conversion clips these modes at 255
            image = _convert_array_to_image(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise LimitError(
            f"is an image of over {MAX_IMAGE_PIXELS:,} pixels, or with an aspect ratio over {MAX_ASPECT_RATIO}"
        ) from None
    except Image.UnidentifiedImageError:
        raise InputError(_NOT_AN_IMAGE_MESSAGE) from None
    except Exception as error:  # the decoders have no common exception type
        raise InputError(f"is a corrupt image: {error}") from None


def _open_image(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    if type(value) is not bytes:
        return _convert_array_to_image(value)
    if len(value) > MAX_IMAGE_BYTES:
        raise LimitError(f"is an image of over {MAX_IMAGE_BYTES >> 20} MiB")
    return Image.open(io.BytesIO(value), formats=_FORMATS)


def _convert_array_to_image(value: Any) -> Image.Image:
    """Convert an array of shape (height, width), (height, width, channels) or (channels, height, width)."""
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "fiub" or not pixels.size:
        raise InputError(_NOT_AN_IMAGE_MESSAGE)
    if pixels.dtype != np.uint8:
        scaled_pixels = pixels.astype(np.float32) * (255 / _infer_white_level(pixels))
        pixels = np.rint(scaled_pixels).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _infer_white_level(pixels: Array) -> int:
    """Return the smallest white level whose range contains `pixels`. Only floats and booleans can have the level 1."""
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    white_levels = _WHITE_LEVELS if pixels.dtype.kind in "fb" else _WHITE_LEVELS[1:]
    lower_bound, upper_bound = _FLOAT_RANGE if pixels.dtype.kind == "f" else (0, 1)
    white_level = next((level for level in white_levels if maximum <= upper_bound * level), None)
    if white_level is None or minimum < lower_bound * white_level:
        raise InputError(
            f"has pixels from {minimum:g} to {maximum:g}: scale them to 0 to 1, 0 to 255 or 0 to 65,535, "
            "without subtracting a mean"
        )
    return white_level
