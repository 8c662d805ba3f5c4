"""Load an encoder by name. From the Hugging Face Hub, only configuration, vocabulary and safetensors are downloaded."""

import functools
import threading
import weakref
from pathlib import Path
from typing import Any

from ..errors import EncoderError
from .backbone import Backbone
from .encoder import Encoder

TORCHVISION_PREFIX = "torchvision:"
_DOWNLOAD_PATTERNS = ["*.json", "*.txt", "*.model", "*.safetensors"]
"""These match no code and no pickle."""
_CALLABLE_BATCH_SIZE = 64
_encoder_cache: weakref.WeakValueDictionary[tuple[Any, ...], Encoder] = weakref.WeakValueDictionary()
_load_lock = threading.Lock()


def load_encoder(spec: Any, device: str = "cpu", allow_download: bool = True) -> Encoder:
    """Return the encoder for `spec`. A named encoder is shared while it is in use and its files are unchanged.

    Parameters
    ----------
    spec
        A Hugging Face model as `OWNER/MODEL[@REVISION]`, a model directory, `torchvision:ARCHITECTURE[:WEIGHTS_PATH]`,
        a callable that maps a list of values to vectors, or an `Encoder`.
    device
        The torch device on which a named encoder runs.
    allow_download
        Whether to download weights that are not on this machine.
    """
    if isinstance(spec, Encoder):
        return spec
    if callable(spec):
        return _wrap_callable(spec)
    name = str(spec)
    try:
        with _load_lock:
            return _load_named_encoder(name, device, allow_download)
    except ImportError as error:
        raise EncoderError(f'the encoder {name} needs {error.name}: pip install ".[encoders]" in the clone') from error
    except Exception as error:  # the model libraries have no common exception type
        hint = "" if allow_download else ". To download it, name it again in encoders= or --encoder"
        raise EncoderError(f"cannot load the encoder {name}: {error}{hint}") from error


def _wrap_callable(function: Any) -> Encoder:
    backbone = Backbone("any", function, _CALLABLE_BATCH_SIZE)
    if hasattr(function, "state_dict"):  # only a torch module exposes weights to fingerprint
        from .networks import freeze_backbone

        backbone = freeze_backbone(backbone)
    return Encoder(getattr(function, "__name__", type(function).__name__), backbone)


def _load_named_encoder(name: str, device: str, allow_download: bool) -> Encoder:
    is_torchvision = name.startswith(TORCHVISION_PREFIX)
    architecture, _, weights_file = name.removeprefix(TORCHVISION_PREFIX).partition(":")
    if is_torchvision:
        path = Path(weights_file) if weights_file else None
    else:
        path = _resolve_model_directory(name, allow_download)
    cache_key = (name, device, *_get_file_versions(path))
    encoder = _encoder_cache.get(cache_key)
    if encoder is None:
        from . import networks  # torch takes seconds to import

        if path and not is_torchvision:
            backbone = networks.load_from_directory(path, name, device)
        else:
            backbone = networks.load_torchvision_model(architecture, path, device, allow_download)
        encoder = Encoder(name, backbone)
        _encoder_cache[cache_key] = encoder
    return encoder


def _get_file_versions(path: Path | None) -> list[tuple[int, int]]:
    """Return the modification time and the size of each model file at or below `path`."""
    if path is None:
        return []
    model_files = [file for pattern in _DOWNLOAD_PATTERNS for file in path.rglob(pattern)]
    statuses = [file.stat() for file in sorted([path, *model_files]) if not file.is_dir()]
    return [(status.st_mtime_ns, status.st_size) for status in statuses]


def _resolve_model_directory(name: str, allow_download: bool) -> Path:
    """Return the directory of a local or Hub model."""
    if Path(name).is_dir():
        return Path(name)
    repository, _, revision = name.partition("@")
    if repository.count("/") > 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such directory")
    return _resolve_hub_snapshot(repository, revision or None, allow_download)


def _resolve_hub_snapshot(repository: str, revision: str | None, allow_download: bool) -> Path:
    """Return the cache directory of a Hub model.

    A cached revision is never replaced, so a new revision on the Hub does not affect a model. If another library
    cached only some of its files, the rest are downloaded. A complete one is used without contacting the Hub.
    """
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, IncompleteSnapshotError, LocalEntryNotFoundError

    download = functools.partial(snapshot_download, repository, allow_patterns=_DOWNLOAD_PATTERNS)
    try:
        directory = Path(download(revision=revision, local_files_only=True))
        if allow_download:
            get_cached_repo_tree(repository, revision=directory.name)  # the listing that proves it complete
        return directory
    except CachedRepoTreeNotFoundError:
        revision = directory.name
    except IncompleteSnapshotError as error:
        revision = Path(error.snapshot_path).name
    except LocalEntryNotFoundError:
        pass
    if not allow_download:
        raise FileNotFoundError("it is not on this machine")
    return Path(download(revision=revision))
