"""A model per key, such as a customer or a site, with optional delegation to a shared model."""

from .blobs import BlobStore, DirectoryBlobStore
from .classifier import KeyedClassifier
from .keys import normalize_key
from .manifest import Manifest, list_blob_digests
from .results import KeyedResult, KeyFailure, KeyVerdict
from .statistics import KeyStatistics

__all__ = [
    "BlobStore",
    "DirectoryBlobStore",
    "KeyFailure",
    "KeyStatistics",
    "KeyVerdict",
    "KeyedClassifier",
    "KeyedResult",
    "Manifest",
    "list_blob_digests",
    "normalize_key",
]
