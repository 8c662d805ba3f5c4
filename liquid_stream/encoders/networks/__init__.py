"""Load pretrained networks without their heads, and their preprocessing, through the libraries that define them."""

import json
from pathlib import Path
from typing import Any

from ..backbone import Backbone
from .base import freeze_backbone
from .image_models import load_timm_model, load_torchvision_model
from .text_models import load_sentence_transformer
from .transformers_vision import load_transformers_vision_model

__all__ = ["freeze_backbone", "load_from_directory", "load_torchvision_model"]


def load_from_directory(directory: Path, name: str, device: str) -> Backbone:
    """Load a timm, Transformers vision or Sentence Transformers model, as its configuration files indicate."""
    if not any(directory.rglob("*.safetensors")):
        raise ValueError("it has no weights as safetensors, and pickles are not opened")
    if not any(directory.glob("*.json")):
        raise ValueError("it has weights but no config.json")
    if "pretrained_cfg" in _read_config(directory / "config.json"):
        return load_timm_model(directory, device)
    if _has_image_processor(directory):
        return load_transformers_vision_model(directory, device)
    return load_sentence_transformer(directory, name, device)


def _has_image_processor(directory: Path) -> bool:
    """Transformers saves an image processor in its own file, or inside the processor of a multimodal model."""
    if (directory / "preprocessor_config.json").exists():
        return True
    is_sentence_transformer = (directory / "modules.json").exists()
    return "image_processor" in _read_config(directory / "processor_config.json") and not is_sentence_transformer


def _read_config(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
