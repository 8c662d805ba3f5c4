"""Load text models through Sentence Transformers, and choose their prompt."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from ..backbone import Backbone, EmbedFunction
from .base import compute_fingerprint, finalize_backbone, load_transformers_checkpoint

TEXT_BATCH_SIZE = 128
CPU_TEXT_SUB_BATCH_SIZE = 16
"""On the CPU, a batch of texts runs in groups of this many, of similar length."""
E5_PROMPT = "query: "
"""E5's authors require this prefix on texts that are classified, but its configuration files do not declare it."""
_E5_NAME_PATTERN = r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?"


def load_sentence_transformer(directory: Path, name: str, device: str) -> Backbone:
    from sentence_transformers import SentenceTransformer

    model_options = {"use_safetensors": True, "dtype": torch.float32}
    model = SentenceTransformer(str(directory), device=device, local_files_only=True, model_kwargs=model_options)
    _validate_transformer(model, directory)

    def create_embed(prompt: str) -> EmbedFunction:
        def embed_texts(texts: list[str]) -> Any:
            batch_size = CPU_TEXT_SUB_BATCH_SIZE if device == "cpu" else len(texts)
            unprefixed_texts = [text.removeprefix(prompt) for text in texts]
            return model.encode(unprefixed_texts, prompt=prompt or None, batch_size=batch_size, show_progress_bar=False)

        return embed_texts

    fingerprint = compute_fingerprint(model, exclude=".pooler.")  # unused, and possibly initialized at random
    prompt = _select_prompt(model, directory, name)
    embed = create_embed(prompt)
    backbone = Backbone("text", embed, TEXT_BATCH_SIZE, fingerprint, variant=prompt, create_embed=create_embed)
    return finalize_backbone(backbone, device)


def _validate_transformer(model: Any, directory: Path) -> None:
    """Raise ValueError for missing weights or a missing vocabulary, which Sentence Transformers accepts."""
    from sentence_transformers.base.modules import Transformer

    module = model[0]
    if not isinstance(module, Transformer):
        return
    modules_path = directory / "modules.json"
    subdirectory = json.loads(modules_path.read_bytes())[0]["path"] if modules_path.exists() else ""
    load_transformers_checkpoint(type(module.auto_model), directory / subdirectory, config=module.auto_model.config)
    if len(module.tokenizer) <= len(module.tokenizer.all_special_tokens):
        raise ValueError("its tokenizer has no vocabulary; add tokenizer.json")


def _select_prompt(model: Any, directory: Path, name: str) -> str:
    """Return the prompt for classification, or "" to leave the model's default prompt, if it has one, in effect."""
    prompts = {task.lower(): prompt for task, prompt in model.prompts.items()}
    if prompts.get("classification"):
        return prompts["classification"]
    if model.default_prompt_name:
        return ""
    return E5_PROMPT if prompts.get("query") == E5_PROMPT or _is_e5_model(directory, name) else ""


def _is_e5_model(directory: Path, name: str) -> bool:
    """Recognize E5 by its model id or directory name, or by the name in its model card's metadata."""
    if re.search(rf"(^|/){_E5_NAME_PATTERN}(/?$|@)", name):
        return True
    card_path = directory / "README.md"
    model_card = card_path.read_text("utf-8", "replace") if card_path.exists() else ""
    return re.search(rf"^- name: {_E5_NAME_PATTERN}$", model_card, re.MULTILINE) is not None
