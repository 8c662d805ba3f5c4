"""Each library's models give the vectors that the library itself computes, or are rejected with the cause."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from torchvision import models

from liquid_stream import EncoderError, LiquidClassifier
from liquid_stream.encoders import ColumnEncoders, load_encoder, loading
from liquid_stream.encoders.backbone import Backbone
from tests.sample_images import MINILM_MODEL_ID, RESNET_MODEL_ID, load_sample_photo

TINY_TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TINY_STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
TEXT = "my card is late"


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def save_vision_model(model, directory):
    """Save `model` with an image processor, and return the processed sample photograph."""
    processor = transformers.ViTImageProcessor()
    model.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return processor(load_sample_photo(), return_tensors="pt").pixel_values


def save_text_model(directory):
    from sentence_transformers import SentenceTransformer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", "order", ".", *TEXT.split()]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    config = transformers.BertConfig(vocab_size=len(tokens), **TINY_TRANSFORMER)
    transformers.BertModel(config).save_pretrained(directory)
    model = SentenceTransformer(str(directory), local_files_only=True)
    model.save(str(directory), create_model_card=False)
    return model


def update_config(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rename_weights(directory, old_text, new_text):
    path = directory / "model.safetensors"
    weights = {name.replace(old_text, new_text): tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(weights, path)


def assert_vector_equal(encoder, value, expected):
    [vector] = encoder.encode_values([value])
    np.testing.assert_allclose(vector, torch.as_tensor(expected).detach().flatten(), atol=1e-4)


def restore_without_variant(column, encoder):
    """Load `encoder` from a manifest of snapshot format 2, which has no variant and no signatures."""
    manifest = [[column, encoder.name, encoder.backbone.fingerprint, False]]
    return ColumnEncoders.from_manifest(manifest, None, "cpu").by_column[column]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("PoolFormer", TINY_STAGES),
        ("Segformer", TINY_STAGES | {"num_attention_heads": [1] * 4}),
        ("Cvt", {"embed_dim": [8] * 3, "depth": [3] * 3, "num_heads": [1] * 3}),
        ("ConvNext", TINY_STAGES),
        ("ViT", TINY_TRANSFORMER),
        ("IJepa", TINY_TRANSFORMER),
    ],
)
def test_classifier_vector_is_the_input_of_its_classification_layer(tmp_path, family, options):
    config = getattr(transformers, f"{family}Config")(**options)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    pixels = save_vision_model(model, tmp_path)
    layer_inputs = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: layer_inputs.extend(inputs))
    model(pixels)
    assert_vector_equal(load_encoder(tmp_path), load_sample_photo(), layer_inputs[0])


def test_feature_map_is_averaged_except_for_a_stored_model(tmp_path):
    model = transformers.PoolFormerModel(transformers.PoolFormerConfig(**TINY_STAGES))
    feature_map = model(save_vision_model(model, tmp_path)).last_hidden_state
    encoder = load_encoder(tmp_path)
    assert_vector_equal(encoder, load_sample_photo(), feature_map.mean((2, 3)))
    assert_vector_equal(restore_without_variant("image", encoder), load_sample_photo(), feature_map[:, 0])


def test_masked_autoencoder_sees_all_patches(tmp_path):
    decoder_options = {f"decoder_{name}": value for name, value in TINY_TRANSFORMER.items()}
    model = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**TINY_TRANSFORMER, **decoder_options))
    pixels = save_vision_model(model, tmp_path)
    model.config.mask_ratio = 0.0
    assert_vector_equal(load_encoder(tmp_path), load_sample_photo(), model.vit(pixels).last_hidden_state[:, 0])


def test_clip_directory_with_a_combined_processor_encodes_images(tmp_path):
    config = transformers.CLIPConfig(text_config=TINY_TRANSFORMER, vision_config=TINY_TRANSFORMER)
    model = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), transformers.CLIPTokenizer())
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pixels = processor(images=load_sample_photo(), return_tensors="pt").pixel_values
    assert_vector_equal(load_encoder(tmp_path), load_sample_photo(), model.vision_model(pixels).pooler_output)


def test_bfloat16_checkpoint_runs_in_float32(tmp_path):
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, **TINY_STAGES)).bfloat16()
    pixels = save_vision_model(model, tmp_path)
    assert_vector_equal(load_encoder(tmp_path), load_sample_photo(), model.float()(pixels).pooler_output)


def test_densenet_loads_the_key_names_of_its_published_weights(tmp_path):
    model = models.densenet121().eval()
    weights = {
        re.sub(r"(denselayer\d+\.[a-z]+)([12])", r"\1.\2", name): tensor
        for name, tensor in model.state_dict().items()
        if "num_batches_tracked" not in name
    }
    assert "features.denseblock1.denselayer1.norm.1.weight" in weights
    torch.save(weights, tmp_path / "net.pth")
    model.classifier = torch.nn.Identity()
    expected = model(models.DenseNet121_Weights.DEFAULT.transforms()(load_sample_photo())[None])
    assert_vector_equal(load_encoder(f"torchvision:densenet121:{tmp_path}/net.pth"), load_sample_photo(), expected)


def test_network_with_random_output_is_rejected():
    backbone = Backbone("text", lambda texts: torch.rand(len(texts), 16), batch_size=1)
    with pytest.raises(ValueError, match="its vectors are random"):
        backbone.run_probes()


def test_text_model_with_unmatched_weight_names_is_rejected(tmp_path):
    save_text_model(tmp_path)
    rename_weights(tmp_path, "encoder.", "backbone.")
    with pytest.raises(EncoderError, match=r"no weights for 16 parameter.*such as encoder\.layer\.0"):
        load_encoder(tmp_path)


def test_timm_model_with_unmatched_weight_names_is_rejected(tmp_path):
    directory = shutil.copytree(loading._resolve_model_directory(RESNET_MODEL_ID, True), tmp_path / "net")
    rename_weights(directory, "layer4.", "stage4.")
    with pytest.raises(EncoderError, match=r"Missing key.*layer4"):
        load_encoder(directory)


def test_text_model_without_a_vocabulary_is_rejected(tmp_path):
    save_text_model(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(EncoderError, match="no vocabulary"):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("config_sentence_transformers.json", {"prompts": {"a": "order order: "}, "default_prompt_name": "a"}),
        ("sentence_bert_config.json", {"max_seq_length": 4}),
    ],
)
def test_load_fails_if_the_text_configuration_changed(tmp_path, file_name, changes):
    save_text_model(tmp_path)
    data = LiquidClassifier(encoders={"text": tmp_path}).to_bytes()
    assert LiquidClassifier.from_bytes(data).encoders == {"text": str(tmp_path)}
    update_config(tmp_path / file_name, **changes)
    with pytest.raises(EncoderError, match=r"same weights .* but computes other vectors"):
        LiquidClassifier.from_bytes(data)


def test_load_fails_if_the_image_preprocessing_changed(tmp_path):
    save_vision_model(transformers.ViTModel(transformers.ViTConfig(**TINY_TRANSFORMER)), tmp_path)
    data = LiquidClassifier(encoders={"image": tmp_path}).to_bytes()
    update_config(tmp_path / "preprocessor_config.json", do_normalize=False)
    with pytest.raises(EncoderError, match="computes other vectors"):
        LiquidClassifier.from_bytes(data)


def test_e5_prompt_is_added_once_and_is_stored_in_the_snapshot(tmp_path):
    directory = tmp_path / "e5-small-v2"
    reference = save_text_model(directory)
    expected = reference.encode(f"query: {TEXT}")
    encoder = load_encoder(directory)
    assert_vector_equal(encoder, TEXT, expected)
    assert_vector_equal(encoder, f"query: {TEXT}", expected)

    data = LiquidClassifier(encoders={"text": directory}).to_bytes()
    copy_directory = shutil.copytree(directory, tmp_path / "weights")
    restored_model = LiquidClassifier.from_bytes(data, encoders={"text": copy_directory})
    for model in restored_model, restored_model.clone(), restored_model.frozen():
        assert_vector_equal(model.encoding.by_column["text"], TEXT, expected)
    assert_vector_equal(restore_without_variant("text", encoder), TEXT, reference.encode(TEXT))


def test_prompt_is_read_from_the_model_card_or_the_configuration(tmp_path):
    reference = save_text_model(tmp_path)
    assert_vector_equal(load_encoder(tmp_path), TEXT, reference.encode(TEXT))
    (tmp_path / "README.md").write_text("---\nmodel-index:\n- name: multilingual-e5-base\n---\n")
    assert_vector_equal(load_encoder(f"{tmp_path}/"), TEXT, reference.encode(f"query: {TEXT}"))
    update_config(tmp_path / "config_sentence_transformers.json", prompts={"Classification": "order: "})
    assert_vector_equal(load_encoder(tmp_path), TEXT, reference.encode(f"order: {TEXT}"))


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [(MINILM_MODEL_ID, "c4bda5624cc2fdc1b95de0888f7389bf"), (RESNET_MODEL_ID, "01db9e18ec0cae091fb8eb5e3835f417")],
)
def test_manifest_of_an_earlier_version_loads(name, fingerprint):
    encoder = load_encoder(name)
    assert ColumnEncoders.from_manifest([["x", name, fingerprint, False]], None, "cpu").by_column == {"x": encoder}


def test_cache_with_only_the_weights_is_completed_and_its_revision_can_be_pinned(tmp_path, monkeypatch):
    snapshot_directory = loading._resolve_model_directory(RESNET_MODEL_ID, True)
    commit_hash = snapshot_directory.name
    repository_directory = tmp_path / snapshot_directory.parents[1].name
    (repository_directory / "snapshots" / commit_hash).mkdir(parents=True)
    shutil.copy(snapshot_directory / "model.safetensors", repository_directory / "snapshots" / commit_hash)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hf_hub_download(RESNET_MODEL_ID, "model.safetensors")  # as `timm.create_model` does
    with pytest.raises(EncoderError, match=r"no config\.json.*name it again"):
        load_encoder(RESNET_MODEL_ID, allow_download=False)

    assert load_encoder(RESNET_MODEL_ID).backbone.embedding_size == 512

    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("unexpected network access"))
    assert loading._resolve_model_directory(f"{RESNET_MODEL_ID}@{commit_hash}", True).name == commit_hash
    with pytest.raises(EncoderError, match="not on this machine"):
        load_encoder(f"{RESNET_MODEL_ID}@{'0' * 40}", allow_download=False)
