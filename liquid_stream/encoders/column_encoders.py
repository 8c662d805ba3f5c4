"""The encoders of a model, by column."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import EncoderError, InputError
from ..parsing import names
from ..parsing.rows import Rows
from ..parsing.rows_builder import ColumnValues
from .encoder import Encoder
from .loading import load_encoder
from .probes import signatures_match


class _ManifestEntry(NamedTuple):
    """What a snapshot stores about an encoder. Older snapshots lack the fields that have defaults."""

    name: str
    fingerprint: str
    is_callable: bool
    variant: str = ""
    signatures: Sequence[Sequence[float]] = ()


class ColumnEncoders:
    """Replaces the images or texts of some columns with their embeddings.

    Parameters
    ----------
    specs
        A model name, a path or a callable for each column. See `load_encoder`.
    device
        The torch device on which the encoders run.
    allow_download
        Whether to download weights that are not on this machine.

    Attributes
    ----------
    by_column : dict
        The `Encoder` of each column.
    """

    def __init__(
        self, specs: Mapping[Any, Any] | None = None, device: str = "cpu", allow_download: bool = True
    ) -> None:
        self._specs = dict(specs or {})
        self._device = device
        self.by_column = {column: load_encoder(spec, device, allow_download) for column, spec in self._specs.items()}

    def __bool__(self) -> bool:
        return bool(self.by_column)

    def __deepcopy__(self, memo: dict[int, Any]) -> ColumnEncoders:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        callables = {column: spec for column, spec in self._specs.items() if callable(spec)}
        return _unpickle_encoders, (self.get_manifest(), callables, self._device)

    @property
    def specs(self) -> dict[Any, Any] | None:
        return dict(self._specs) or None

    def encode_rows(self, rows: Rows, dry_run: bool = False) -> Rows:
        """Return `rows` with vectors in the encoded columns. A `dry_run` raises the same errors, but may give zeros."""
        if not self.by_column:
            return rows
        encoded_columns = self.by_column.keys() & rows.columns
        if not encoded_columns:
            return rows
        result, values_by_column = rows.split_columns(encoded_columns)
        result = copy.copy(result)
        result.non_numeric_columns = dict(values_by_column)
        for column in sorted(encoded_columns & values_by_column.keys(), key=names.get_natural_sort_key):
            encoder = self.by_column[column]
            inputs = result.non_numeric_columns.pop(column)
            encode = encoder.validate_values if dry_run else encoder.encode_values
            outputs = encode(inputs.to_list())
            for row, output in zip(inputs.rows, outputs, strict=True):
                if isinstance(output, InputError):
                    raise type(output)(f"feature {column!r} in row {row} {output}")
            present_indices = [i for i, output in enumerate(outputs) if output is not None]
            if present_indices:
                present_rows = np.asarray(inputs.rows)[present_indices].tolist()
                vectors = np.array([outputs[i] for i in present_indices])
                result.non_numeric_columns[column] = ColumnValues(present_rows, vectors)
        return result

    def get_manifest(self) -> list[list[Any]]:
        """Return what a snapshot stores: a list of each column and the fields of its `_ManifestEntry`."""
        manifest = []
        for column, encoder in self.by_column.items():
            backbone = encoder.backbone
            is_callable = backbone.input_type == "any"
            signatures = list(map(list, backbone.signatures))
            entry = _ManifestEntry(encoder.name, backbone.fingerprint, is_callable, backbone.variant, signatures)
            manifest.append([names.encode_name(column), *entry])
        return manifest

    @classmethod
    def from_manifest(
        cls, manifest: list[list[Any]], overrides: Mapping[Any, Any] | None, device: str
    ) -> ColumnEncoders:
        """Load the encoders in `manifest`, and check that they compute the vectors that the model was trained on.

        `overrides` gives new specs by column, and is required for callables. Only these specs may be downloaded.
        """
        entries = {names.decode_name(column): _ManifestEntry(*fields) for column, *fields in manifest}
        overrides = dict(overrides or {})
        unexpected_columns = overrides.keys() - entries.keys()
        if unexpected_columns:
            raise EncoderError(f"the model was trained with no encoder for the column {unexpected_columns.pop()!r}")
        specs = {}
        loaded_encoders = []  # these references keep the encoders in the weak cache for the constructor
        for column, entry in entries.items():
            if entry.is_callable and column not in overrides:
                raise EncoderError(
                    f"the column {column!r} has a custom encoder, {entry.name}: pass it again in encoders="
                )
            spec = overrides.get(column, entry.name)
            encoder = load_encoder(spec, device, allow_download=column in overrides)
            loaded_encoders.append(encoder)
            restored_encoder = _restore_encoder(encoder, entry, column)
            specs[column] = spec if restored_encoder is encoder else restored_encoder
        return cls(specs, device, allow_download=False)


def _restore_encoder(encoder: Encoder, entry: _ManifestEntry, column: Any) -> Encoder:
    """Return `encoder` in the variant of `entry`. Raise EncoderError if it does not compute the same vectors."""
    original = f"the {entry.name} that the column {column!r} was trained with"
    if encoder.backbone.fingerprint != entry.fingerprint:
        raise EncoderError(
            f"{encoder.name} has other weights than {original}: restore those weights, or train a new model"
        )
    backbone = encoder.backbone.select_variant(entry.variant)
    if entry.signatures and backbone.signatures and not signatures_match(backbone.signatures, entry.signatures):
        raise EncoderError(
            f"{encoder.name} has the same weights as {original}, but computes other vectors: restore its pooling, "
            "preprocessing and tokenizer configuration, or train a new model"
        )
    return encoder if backbone is encoder.backbone else Encoder(encoder.name, backbone)


def _unpickle_encoders(manifest: list[list[Any]], callables: dict[Any, Any], device: str) -> ColumnEncoders:
    return ColumnEncoders.from_manifest(manifest, callables, device)
