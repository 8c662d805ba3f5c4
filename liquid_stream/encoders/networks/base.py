"""The steps that the loaders of all libraries share."""

from collections.abc import Callable, Collection
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from ...numerics.parallel import get_cpu_quota
from ..backbone import Backbone, EmbedFunction

IMAGE_BATCH_SIZE = 8
GPU_BATCH_MULTIPLIER = 8


def freeze_backbone(backbone: Backbone) -> Backbone:
    """Put a user's torch module, `backbone.embed`, in inference mode and fingerprint its weights."""
    module: Any = backbone.embed
    embed = torch.inference_mode()(module.eval().__call__)
    return backbone._replace(embed=embed, fingerprint=compute_fingerprint(module))


def finalize_backbone(backbone: Backbone, device: str) -> Backbone:
    """Adapt the batch size and torch's thread count to the host, and run the probes."""
    torch.set_num_threads(min(torch.get_num_threads(), get_cpu_quota()))
    batch_size = backbone.batch_size if device == "cpu" else backbone.batch_size * GPU_BATCH_MULTIPLIER
    return backbone._replace(batch_size=batch_size).run_probes()


def create_image_embed(model: torch.nn.Module, forward: Callable[[torch.Tensor], Any], device: str) -> EmbedFunction:
    """Move `model` to `device`, and return a function that applies `forward` to a list of preprocessed images."""
    model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def embed_images(images: list[torch.Tensor]) -> torch.Tensor:
        if len({image.shape for image in images}) > 1:
            return torch.cat([embed_images([image]) for image in images])
        return forward(torch.stack(images).to(device, memory_format=torch.channels_last)).flatten(1)

    return embed_images


def load_transformers_checkpoint(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load a Transformers model in float32. Raise ValueError if any weight would be initialized at random."""
    model, loading_info = model_class.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True, use_safetensors=True, **options
    )
    missing_keys = loading_info["missing_keys"]
    require_weights([key for key in missing_keys if not key.startswith("pooler.")])
    if missing_keys:  # the checkpoint of a classifier or a language model has no pooler
        model.pooler = None
    return model


def require_weights(missing_keys: Collection[str]) -> None:
    if missing_keys:
        raise ValueError(f"it has no weights for {len(missing_keys)} parameter(s), such as {min(missing_keys)}")


def compute_fingerprint(model: torch.nn.Module, exclude: str | None = None) -> str:
    """Hash the floating-point weights, except those whose name contains `exclude`.

    The names are not hashed, so the fingerprint does not change if a library renames its parameters.
    """
    digests = [
        sha256(tensor.detach().float().cpu().contiguous().numpy()).digest()
        for name, tensor in model.state_dict().items()
        if (exclude is None or exclude not in name) and tensor.is_floating_point()
    ]
    return sha256(b"".join(sorted(digests))).hexdigest()[:32]
