"""The network of an encoder, independent of the library that defines it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..numerics.arrays import Array
from .probes import compute_signatures, create_probes, signatures_match

type EmbedFunction = Callable[[list[Any]], Any]


class Backbone(NamedTuple):
    """The network of an encoder.

    Attributes
    ----------
    input_type
        What the network takes. A user's callable takes "any", and receives the values unchanged.
    embed
        Maps a list of preprocessed inputs to an array or tensor of shape (n_inputs, embedding_size).
    batch_size
        The maximum number of inputs in one call of `embed`.
    fingerprint
        A digest of the weights, or "" for a callable that is not a torch module.
    preprocess
        Applied to each input before `embed`.
    variant
        A text model's prompt or an image model's pooling, if the loader chose one that the model's files do not
        specify. Otherwise "". A snapshot stores it, so a change of the loader's choice does not affect a trained model.
    create_embed
        Returns `embed` for a variant. None if the network has no variants.
    embedding_size
        The length of a vector, or 0 for a user's callable.
    signatures
        The signatures of the probes' vectors. Empty for a user's callable.
    """

    input_type: Literal["image", "text", "any"]
    embed: EmbedFunction
    batch_size: int
    fingerprint: str = ""
    preprocess: Callable[[Any], Any] = lambda value: value
    variant: str = ""
    create_embed: Callable[[str], EmbedFunction] | None = None
    embedding_size: int = 0
    signatures: Sequence[Sequence[float]] = ()

    def compute_vectors(self, inputs: list[Any]) -> Array:
        """Run `embed` on preprocessed inputs, and convert its output to a float32 array."""
        output = self.embed(inputs)
        return np.asarray(output.detach().float().cpu() if hasattr(output, "detach") else output, np.float32)

    def run_probes(self) -> Backbone:
        """Return a copy with `embedding_size` and `signatures`. Raise ValueError if the output is not reproducible."""
        inputs = [self.preprocess(probe) for probe in create_probes(self.input_type)]
        vectors = self.compute_vectors(inputs)
        signatures = compute_signatures(vectors)
        repeated_signatures = compute_signatures(self.compute_vectors(inputs[:1]))
        if not signatures_match(repeated_signatures, signatures[:1]):
            raise ValueError("its vectors are random or not finite: two runs on the same input do not match")
        return self._replace(embedding_size=vectors.shape[1], signatures=signatures)

    def select_variant(self, variant: str) -> Backbone:
        """Return a backbone that shares these weights and has the prompt or pooling `variant`."""
        if variant == self.variant or self.create_embed is None:
            return self
        return self._replace(variant=variant, embed=self.create_embed(variant)).run_probes()
