"""A net with piecewise-linear embeddings of the numeric features, trained by SOAP."""

from .net import EmbeddingNet

__all__ = ["EmbeddingNet"]
