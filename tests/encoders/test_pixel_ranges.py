"""An image has the same pixels in every numeric type and range."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from liquid_stream import InputError
from liquid_stream.encoders.images import decode_image
from tests.sample_images import encode_image, load_sample_photo

PHOTO = np.asarray(load_sample_photo())
GREY_PHOTO = np.asarray(load_sample_photo().convert("L"))
PIXEL_FORMATS = [
    *((np.float32, white_level) for white_level in (1, 255, 65_535)),
    *((np.uint16, white_level) for white_level in (255, 1_023, 4_095, 65_535)),
    *((np.int32, white_level) for white_level in (255, 65_535)),
]


def convert_pixels(pixels, dtype, white_level):
    scaled_pixels = pixels / 255 * white_level
    return (scaled_pixels if white_level == 1 else np.rint(scaled_pixels)).astype(dtype)


@pytest.mark.parametrize(("dtype", "white_level"), PIXEL_FORMATS)
def test_arrays_and_pil_images_decode_to_the_photograph(dtype, white_level):
    np.testing.assert_array_equal(decode_image(convert_pixels(PHOTO, dtype, white_level)), PHOTO)
    image = Image.fromarray(convert_pixels(GREY_PHOTO, dtype, white_level))
    assert image.mode in ("F", "I", "I;16")
    np.testing.assert_array_equal(decode_image(image).getchannel("G"), GREY_PHOTO)


def test_png_with_twelve_bit_pixels_decodes_to_the_photograph():
    data = encode_image(Image.fromarray(convert_pixels(GREY_PHOTO, np.uint16, 4_095)))
    np.testing.assert_array_equal(decode_image(data).getchannel("G"), GREY_PHOTO)


@settings(max_examples=30, derandomize=True)
@given(white_level=st.sampled_from([1, 255]), minimum=st.floats(-0.2, 0), maximum=st.floats(1, 1.5))
def test_overshooting_float_pixels_are_clipped(white_level, minimum, maximum):
    pixels = PHOTO / 255
    pixels[0, 0] = minimum
    pixels[0, 1] = maximum
    expected = PHOTO.copy()
    expected[0, 0] = 0
    expected[0, 1] = 255
    np.testing.assert_array_equal(decode_image(pixels * white_level), expected)


@pytest.mark.parametrize("pixels", [PHOTO / 127.5 - 1, PHOTO * np.nan, PHOTO * 1e6, PHOTO.astype(int) - 128])
def test_pixels_of_an_unknown_range_are_rejected(pixels):
    with pytest.raises(InputError, match=r"has pixels from .* scale them to 0 to 1"):
        decode_image(pixels)
