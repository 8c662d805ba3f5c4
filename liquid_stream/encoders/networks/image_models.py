"""Load the image classifiers of timm and torchvision."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from ..backbone import Backbone
from .base import IMAGE_BATCH_SIZE, compute_fingerprint, create_image_embed, finalize_backbone, require_weights

_DENSENET_LAYER_PATTERN = re.compile(r"\.(norm|conv)\.([12])\.")
"""DenseNet's published weights have keys such as `norm.1.weight` for the parameter `norm1.weight`."""


def load_timm_model(directory: Path, device: str) -> Backbone:
    import timm

    name = f"local-dir:{directory}"
    timm.create_model(name, pretrained=True)  # timm rejects missing weights only if the head is kept
    model = timm.create_model(name, pretrained=True, num_classes=0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return _build_backbone(model, transform, device)


def load_torchvision_model(architecture: str, weights_path: Path | None, device: str, allow_download: bool) -> Backbone:
    """Load a torchvision architecture with the weights at `weights_path`, or with its default weights if None."""
    from safetensors.torch import load_file
    from torchvision import models

    default_weights = models.get_model_weights(architecture).DEFAULT
    if weights_path is None:
        cached_path = Path(torch.hub.get_dir(), "checkpoints", Path(urlsplit(default_weights.url).path).name)
        if not (allow_download or cached_path.exists()):
            raise FileNotFoundError("its weights are not on this machine")
        state_dict = default_weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    elif weights_path.suffix == ".safetensors":
        state_dict = load_file(weights_path)
    else:
        state_dict = torch.load(weights_path, "cpu", weights_only=True)
    if architecture.startswith("densenet"):
        state_dict = {_DENSENET_LAYER_PATTERN.sub(r".\1\2.", key): tensor for key, tensor in state_dict.items()}

    is_inception = architecture in ("googlenet", "inception_v3")
    options = {"transform_input": True, "init_weights": False} if is_inception else {}
    model = models.get_model(architecture, **options)
    linear_layer_names = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    if linear_layer_names:  # the last one is the classification head
        model.set_submodule(linear_layer_names[-1], torch.nn.Identity())
    require_weights(model.load_state_dict(state_dict, strict=False).missing_keys)
    return _build_backbone(model, default_weights.transforms(), device)


def _build_backbone(model: torch.nn.Module, preprocess: Callable[[Any], torch.Tensor], device: str) -> Backbone:
    fingerprint = compute_fingerprint(model)
    embed = create_image_embed(model, model, device)
    return finalize_backbone(Backbone("image", embed, IMAGE_BATCH_SIZE, fingerprint, preprocess), device)
