"""Load the vision models of Transformers, and choose how their output is pooled to one vector."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..backbone import Backbone, EmbedFunction
from ..probes import create_probes
from .base import (
    IMAGE_BATCH_SIZE,
    compute_fingerprint,
    create_image_embed,
    finalize_backbone,
    load_transformers_checkpoint,
)

DEFAULT_POOLING = ""
"""The model's pooled output, or else its first token."""
CLASSIFIER_POOLING = "classifier"
"""The input of the classification layer, for a checkpoint that pools in its head."""
MEAN_POOLING = "mean"
"""The mean of the last hidden state over all positions."""


def load_transformers_vision_model(directory: Path, device: str) -> Backbone:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    model = load_transformers_checkpoint(AutoModel, directory, trust_remote_code=False)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    fingerprint = compute_fingerprint(model)

    def preprocess_image(image: Image.Image) -> torch.Tensor:
        return processor(image, return_tensors="pt").pixel_values[0]

    def create_embed(pooling: str) -> EmbedFunction:
        if pooling == CLASSIFIER_POOLING:
            classifier = _load_headless_classifier(model, directory)
            return create_image_embed(classifier, lambda pixels: classifier(pixel_values=pixels).logits, device)
        return create_image_embed(model, lambda pixels: _pool_output(_run_model(model, pixels), pooling), device)

    pooling = _select_pooling(model, preprocess_image(create_probes("image")[0]))
    embed = create_embed(pooling)
    backbone = Backbone("image", embed, IMAGE_BATCH_SIZE, fingerprint, preprocess_image, pooling, create_embed)
    return finalize_backbone(backbone, device)


def _select_pooling(model: Any, sample_pixels: torch.Tensor) -> str:
    with torch.no_grad():
        output = _run_model(model, sample_pixels[None])
    if output.get("pooler_output") is not None:
        return DEFAULT_POOLING
    has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
    if has_class_token and output.last_hidden_state.ndim == 3:
        return DEFAULT_POOLING
    is_classifier = any(name.endswith("ForImageClassification") for name in model.config.architectures or ())
    return CLASSIFIER_POOLING if is_classifier else MEAN_POOLING


def _run_model(model: Any, pixels: torch.Tensor) -> Any:
    """Run `model`, or its vision tower if it is multimodal."""
    if model.config.model_type == "vit_mae":  # it sorts the patches by `noise`, which is random by default
        patch_indices = torch.arange(model.embeddings.patch_embeddings.num_patches, device=pixels.device)
        return model(pixel_values=pixels, noise=patch_indices.expand(len(pixels), -1))
    return getattr(model, "vision_model", model)(pixel_values=pixels)


def _pool_output(output: Any, pooling: str) -> torch.Tensor:
    if pooling == MEAN_POOLING:
        hidden_state = output.last_hidden_state
        is_feature_map = hidden_state.ndim == 4
        return hidden_state.mean((2, 3) if is_feature_map else 1)
    return output.last_hidden_state[:, 0] if output.get("pooler_output") is None else output.pooler_output


def _load_headless_classifier(base_model: Any, directory: Path) -> Any:
    """Return a classifier that shares `base_model`, and whose logits are the input of its classification layer."""
    from transformers import AutoModelForImageClassification

    classifier = load_transformers_checkpoint(AutoModelForImageClassification, directory, trust_remote_code=False)
    classifier.set_submodule(classifier.base_model_prefix, base_model)
    for name, layer in list(classifier.named_children()):
        if isinstance(layer, torch.nn.Linear):
            classifier.set_submodule(name, torch.nn.Identity())
    return classifier
