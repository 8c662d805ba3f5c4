"""Frozen encoders. The images are scikit-learn's handwritten digits and photographs."""

import base64
import io
import pickle
import shutil
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file
from torchvision import models

from liquid_stream import EncoderError, InputError, LimitError, LiquidClassifier, Rows
from liquid_stream.encoders import ColumnEncoders, load_encoder, loading
from liquid_stream.encoders.images import decode_image, extract_image_data
from tests.sample_images import MINILM_MODEL_ID, RESNET_MODEL_ID, encode_image, load_digit_images, load_sample_photo
from tests.streams import decompress_snapshot

TICKETS = {
    "card": ["My card was stolen", "I lost my debit card", "Someone took my card", "Please block my missing card"],
    "login": ["I forgot my password", "Cannot sign in to the app", "My login fails", "Reset my passcode please"],
}


@pytest.fixture(scope="module")
def resnet():
    return load_encoder(RESNET_MODEL_ID)


def test_text_encoder_generalizes_alongside_numeric_columns():
    model = LiquidClassifier(encoders={"ticket.text": MINILM_MODEL_ID}, seed=0)
    for label, texts in TICKETS.items():
        model.learn_many([{"ticket": {"text": text}, "age": 3} for text in texts] * 8, [label] * 32)
    X_test = [{"ticket.text": "A thief has the Visa"}, {"ticket.text": "Locked out of the website"}]
    assert model.predict_many(X_test).tolist() == ["card", "login"]
    assert model.kinds == {"age": "number", "ticket.text": "vector"}
    data = model.to_bytes()
    assert b"ticket.text" in decompress_snapshot(data)
    assert b"stolen" not in decompress_snapshot(data)
    for restored in LiquidClassifier.from_bytes(data), pickle.loads(pickle.dumps(model)), model.frozen():
        assert restored.predict_proba_many(X_test).equals(model.predict_proba_many(X_test))
    assert model.clone().encoding.by_column == model.encoding.by_column
    model.learn_many([{"ticket.text": text} for text in ("", 12, "\ud800", None)], ["card"] * 4)


def test_vectors_match_timm(resnet):
    import timm

    model = timm.create_model(f"hf-hub:{RESNET_MODEL_ID}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(load_sample_photo())[None]).detach().numpy()
    np.testing.assert_allclose(resnet.encode_values([encode_image(load_sample_photo())]), expected, atol=1e-4)


def test_all_image_formats_give_the_same_vector(resnet):
    image = load_sample_photo()
    png_bytes = encode_image(image)
    png_base64 = base64.b64encode(png_bytes).decode()
    pixels = np.asarray(image)
    representations = [
        png_bytes,
        image,
        pixels,
        pixels / 255,
        torch.tensor(pixels).permute(2, 0, 1),
        pixels.tolist(),
        png_base64,
        f"data:image/png;base64,{png_base64}",
        base64.encodebytes(png_bytes).decode(),
        encode_image(image, "WEBP", lossless=True),
    ]
    batches = [
        [{"x": value} for value in representations],
        pd.DataFrame({"x": [pixels, pixels]}),
        pa.table({"x": [png_bytes]}),
    ]
    encoders = ColumnEncoders({"x": resnet})
    encoded_batches = [encoders.encode_rows(Rows.from_input(X)) for X in batches]
    vectors = np.concatenate([rows.non_numeric_columns["x"].values for rows in encoded_batches])
    assert vectors.shape == (13, 512)
    assert np.ptp(vectors, axis=0).max() < 1e-4


def test_decode_image_handles_greyscale_transparency_and_exif_rotation():
    image = load_sample_photo()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert decode_image(encode_image(image.rotate(90, expand=True), exif=exif)).tobytes() == image.tobytes()
    grey = image.convert("L")
    for variant in grey, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257):
        assert decode_image(encode_image(variant)).tobytes() == grey.convert("RGB").tobytes()
    for mode, options in ("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}):
        assert decode_image(encode_image(Image.new(mode, (2, 2)), **options)).getpixel((0, 0)) == (255, 255, 255)


def make_png_with_declared_size(width, height):
    """Return a PNG of one pixel whose header declares this size."""
    data = bytearray(encode_image(Image.new("L", (1, 1))))
    data[16:24] = width.to_bytes(4) + height.to_bytes(4)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize(
    ("make_value", "error_class", "message"),
    [
        (lambda: encode_image(load_sample_photo(), "JPEG")[:900], InputError, "corrupt image"),
        (lambda: encode_image(load_sample_photo(), "TIFF"), InputError, "not an image"),
        (lambda: __file__, InputError, "not an image"),
        (lambda: "http://127.0.0.1:1/cat.png", InputError, "not an image"),
        (lambda: [1.0, 2.0], InputError, "512 numbers"),
        (lambda: make_png_with_declared_size(9000, 9000), LimitError, "pixels"),
        (lambda: make_png_with_declared_size(90_000, 90_000), LimitError, "pixels"),
        (lambda: encode_image(Image.new("L", (30_000, 1))), LimitError, "aspect ratio"),
    ],
)
def test_invalid_image_is_rejected_with_its_column_and_row(resnet, make_value, error_class, message):
    model = LiquidClassifier(encoders={"image": resnet})
    for call in model.check_many, model.learn_many:
        with pytest.raises(error_class, match=f"'image' in row 1 .*{message}"):
            call([{"image": load_sample_photo()}, {"image": make_value()}], [0, 1])
    assert (model.rows_learned, model.labels) == (0, ())
    assert extract_image_data(bytearray(b"a")) == b"a"


def test_callable_encodes_each_row_once_and_is_required_to_load():
    encoded_texts = []

    def embed_lengths(texts):
        encoded_texts.extend(texts)
        return [[len(text), 1] for text in texts]

    model = LiquidClassifier(encoders={"t": embed_lengths}, seed=0)
    X = [{"t": "x" * n} for n in range(1, 200)]
    model.predict_many(X)
    model.learn_many(X, [n > 100 for n in range(1, 200)])
    assert len(encoded_texts) == len(X)
    with pytest.raises(EncoderError, match="pass it again"):
        LiquidClassifier.from_bytes(model.to_bytes())
    assert LiquidClassifier.from_bytes(model.to_bytes(), encoders={"t": embed_lengths}).predict_one({"t": "x" * 250})


def test_concurrent_callers_share_a_batch():
    batch_sizes = []
    released = threading.Event()

    def embed_when_released(values):
        released.wait(30)
        batch_sizes.append(len(values))
        return [[value] for value in values]

    encoder = load_encoder(embed_when_released)
    with ThreadPoolExecutor(9) as pool:
        results = pool.map(lambda value: encoder.encode_values([value])[0].item(), range(9))
        while len(encoder._pending) < 9:
            time.sleep(0.01)
        released.set()
        assert list(results) == list(range(9))
    assert len(batch_sizes) <= 2


def test_load_fails_if_the_encoder_weights_changed(resnet, tmp_path):
    directory = shutil.copytree(loading._resolve_model_directory(RESNET_MODEL_ID, False), tmp_path / "net")
    model = LiquidClassifier(encoders={"image": directory}, seed=0)
    model.learn_many(*load_digit_images([0, 1], 4))
    data = model.to_bytes()
    assert len(data) < (directory / "model.safetensors").stat().st_size / 3
    assert LiquidClassifier.from_bytes(data, encoders={"image": RESNET_MODEL_ID}).rows_learned == 8
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    weights["conv1.weight"][0, 0, 0, 0] += 1
    (directory / "model.safetensors").unlink()
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(EncoderError, match="other weights"):
        LiquidClassifier.from_bytes(data)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(EncoderError, match="pickles are not opened"):
        LiquidClassifier.from_bytes(data)


@pytest.mark.parametrize("name", ["nobody/has-this", "torchvision:resnet34"])
def test_snapshot_does_not_download_an_encoder_unless_named_again(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("unexpected network access"))
    with pytest.raises(EncoderError, match=r"not on this machine.*name it again"):
        ColumnEncoders.from_manifest([["image", name, "abc", False]], None, "cpu")


def test_torchvision_loads_a_weights_file_and_rejects_pickled_code(tmp_path):
    net = models.resnet18(num_classes=3).eval()
    weights_path = tmp_path / "net.pth"
    torch.save(net.state_dict(), weights_path)
    net.fc = torch.nn.Identity()
    expected = net(models.ResNet18_Weights.DEFAULT.transforms()(load_sample_photo())[None]).detach().numpy()
    np.testing.assert_allclose(
        load_encoder(f"torchvision:resnet18:{weights_path}").encode_values([load_sample_photo()]), expected, atol=1e-4
    )
    torch.save({"x": io.StringIO}, weights_path)
    with pytest.raises(EncoderError, match="Weights only"):
        load_encoder(f"torchvision:resnet18:{weights_path}")


def test_transformers_vision_model_loads_deterministically(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    config = ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    for directory in tmp_path / "a", tmp_path / "b":
        torch.manual_seed(0)
        ViTForImageClassification(config).save_pretrained(directory)
        ViTImageProcessor().save_pretrained(directory)
    first, second = (load_encoder(tmp_path / name) for name in "ab")
    assert (first.backbone.embedding_size, first.backbone.fingerprint) == (8, second.backbone.fingerprint)
    np.testing.assert_array_equal(
        first.encode_values([load_sample_photo()]), second.encode_values([load_sample_photo()])
    )


def test_missing_dependency_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(EncoderError, match=r'pip install ".\[encoders\]"'):
        LiquidClassifier(encoders={"image": RESNET_MODEL_ID})
