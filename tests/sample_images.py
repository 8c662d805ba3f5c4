"""Real images that need no download, and the ids of the smallest real encoders."""

import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

RESNET_MODEL_ID = "timm/resnet18.a1_in1k"
MINILM_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def load_sample_photo():
    return Image.fromarray(load_sample_image("flower.jpg")).resize((96, 64))


def load_digit_images(classes, rows_per_class, offset=0):
    """Return rows of handwritten digits as PNG, with the classes interleaved, and their labels."""
    digits = load_digits()
    indices_by_class = [np.flatnonzero(digits.target == label)[offset : offset + rows_per_class] for label in classes]
    indices = np.array(indices_by_class).T.ravel()
    images = (Image.fromarray((digits.images[i] * 15).astype(np.uint8)) for i in indices)
    rows = [{"image": encode_image(image)} for image in images]
    return rows, [f"digit {label}" for label in digits.target[indices]]
