"""Convert a user's rows, labels and weights to the blocks that a model receives."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._jit.dispatcher import kernel
from ..encoders import ColumnEncoders
from ..errors import LimitError
from ..numerics.arrays import Array
from ..parsing.labels import validate_labels
from ..parsing.names import get_natural_sort_key
from ..parsing.rows import Rows, require_unique_names
from ..state import Stateful
from . import feature_extraction
from .batch import Batch
from .block import Block
from .column_presence import ColumnPresence, Missingness
from .columns import ColumnRegistry
from .features import DerivedFeature, FeatureRegistry
from .identifier_detector import IdentifierDetector
from .label_encoder import LabelEncoder
from .limits import Limits
from .parsed_batch import ParsedBatch
from .sample_weights import WeightNormalizer, validate_sample_weights
from .target_encoder import TargetEncoder
from .tokens import assemble_block, extract_tokens

PREDICTION_CHUNK_ROWS = 256
"""A longer batch is predicted in chunks, which fit in the CPU cache."""

type FeatureCountValidator = Callable[[int], None]


class _DenseLayout(NamedTuple):
    """The mapping from a batch's plain numeric columns to features, valid for one `version` of the features.

    Attributes
    ----------
    feature_indices
        The ascending feature indices of the known columns among `names`.
    feature_order
        For each of those, its index in `names`. None if that is the identity.
    """

    names: tuple[Hashable, ...]
    version: int
    feature_indices: Array
    feature_order: Array | None


_NO_LAYOUT = _DenseLayout((), -1, np.empty(0, np.int64), None)
_EMPTY_KNOWN_MASK = np.zeros(0, bool)


class Schema(Stateful):
    """A model's columns, features and classes, with their statistics.

    With `has_fixed_features`, the first batch determines the features, as a user's torch module requires. Without
    `detects_identifiers`, a column of integers never gains a second reading, so its features stay as they are.
    """

    _saved_attributes = ("columns", "identifier_detector", "target_encoder", "weight_normalizer", "label_encoder")

    def __init__(
        self,
        limits: Limits | None = None,
        classes: Iterable[Hashable] = (),
        columns: Mapping[Any, str] | None = None,
        has_fixed_features: bool = False,
        encoders: ColumnEncoders | None = None,
        detects_identifiers: bool = True,
    ) -> None:
        self.encoders = encoders or ColumnEncoders()
        self.limits = limits or Limits()
        self.has_fixed_features = has_fixed_features
        self.detects_identifiers = detects_identifiers and not has_fixed_features
        self.columns = ColumnRegistry(columns)
        self.features = FeatureRegistry()
        self.identifier_detector = IdentifierDetector()
        self.target_encoder = TargetEncoder()
        self.weight_normalizer = WeightNormalizer()
        self.label_encoder = LabelEncoder(classes, self.limits.classes)
        self._layout = _NO_LAYOUT

    def declare_kinds(self, columns: Mapping[Any, str] | None) -> None:
        self.columns.declare_kinds(columns)
        self.features.rebuild_metadata(self.columns)

    def get_column_kinds(self) -> dict[Hashable, str]:
        """Return each column's kind as users see it. A declared kind overrides the inferred one."""
        columns = self.columns
        kinds = dict.fromkeys(columns.indices, "number")
        kinds |= {name: column_type.kind for name, column_type in columns.column_types.items()}
        feature_names = list(self.features.indices)
        for feature in np.flatnonzero(self.features.trends["is_clock"]).tolist():
            if kinds[feature_names[feature]] in ("number", "date"):
                kinds[feature_names[feature]] = "clock"
        if columns.declared_kinds:
            kinds |= dict.fromkeys(filter(columns.is_ignored, kinds), "ignored")
        return kinds | {name: "category" if kind == "exact" else kind for name, kind in columns.declared_kinds.items()}

    def get_secondary_kinds(self) -> dict[Hashable, str]:
        """Return the other kind of each column that is read both as a number and as a category."""
        return {
            name: "category" if column_type.kind == "number" else "number"
            for name, column_type in self.columns.column_types.items()
            if column_type.is_dual and not self.columns.is_ignored(name)
        }

    # Batches

    def encode_batch(self, X: Any) -> Batch:
        """Encode rows to predict. Columns that were never learned are dropped."""
        return self._build_batch(self.columns.parse_rows(self.encoders.encode_rows(Rows.from_input(X))))

    def validate_training_batch(
        self, X: Any, y: Any, w: Any = None, validate_feature_count: FeatureCountValidator | None = None
    ) -> None:
        """Raise what `encode_training_batch` would raise, without modifying the schema."""
        rows, labels, _ = _decode_training_inputs(X, y, w)
        if labels:
            self._parse_training_rows(self.encoders.encode_rows(rows, dry_run=True), labels, validate_feature_count)

    def encode_training_batch(
        self,
        X: Any,
        y: Any,
        w: Any = None,
        validate_feature_count: FeatureCountValidator | None = None,
        begin_update: Callable[[], None] = lambda: None,
    ) -> tuple[Batch, Array, Array]:
        """Add a batch's new columns, features and classes, and return it with its class indices and weights.

        Rows of weight 0 are dropped. If the batch is refused, the schema is unchanged.

        Parameters
        ----------
        validate_feature_count
            With `has_fixed_features`, it may raise for the number of features that the batch would give.
        begin_update
            Called after validation and before the first change.
        """
        rows, labels, weights = _decode_training_inputs(X, y, w)
        rows = self.encoders.encode_rows(rows)
        layout = self._get_dense_layout(rows.names)
        has_only_known_numbers = (
            len(layout.feature_indices) == len(rows.names)
            and rows.sparse_entries is None
            and not rows.non_numeric_columns
            and self.columns.indices.keys() >= rows.null_names
        )
        previous_feature_count = len(self.features)
        class_indices = self.label_encoder.find_final_indices(labels)
        if class_indices is not None and (has_only_known_numbers or not labels):
            begin_update()
            batch = Batch(layout.feature_indices, rows.values.T, layout.feature_order)
        else:
            unresolved_labels = labels if class_indices is None else []
            parsed, new_labels = self._parse_training_rows(rows, unresolved_labels, validate_feature_count)
            begin_update()
            self.columns.record_discarded_values(parsed)
            batch = self._build_batch(parsed, self._add_columns_and_features(parsed))
            if class_indices is None:
                class_indices = self.label_encoder.update_classes(labels, new_labels)
        if self.detects_identifiers and self._detect_identifiers(batch, class_indices, previous_feature_count):
            parsed = self.columns.parse_rows(rows)
            batch = self._build_batch(parsed, self._add_columns_and_features(parsed))
        return batch, class_indices, self.weight_normalizer.normalize_weights(weights, len(rows))

    def _detect_identifiers(self, batch: Batch, y: Array, first_new_feature: int) -> bool:
        """Update the detector, and add a category reading to the columns that it finds. Return whether it found any."""
        columns = self.columns
        if first_new_feature < len(self.features):
            new_names = itertools.islice(self.features.indices, first_new_feature, None)
            numeric_names = {
                feature: name
                for feature, name in enumerate(new_names, first_new_feature)
                if name in columns.indices and columns.accepts_category_reading(name)
            }
            self.identifier_detector.add_candidates(numeric_names, batch)
        identifier_features = self.identifier_detector.learn_batch(batch, y)
        if not identifier_features:
            return False
        feature_names = list(self.features.indices)
        for feature in identifier_features:
            columns.add_category_reading(feature_names[feature])
        self.features.rebuild_metadata(columns)
        return True

    def _parse_training_rows(
        self, rows: Rows, y: list[Any], validate_feature_count: FeatureCountValidator | None
    ) -> tuple[ParsedBatch, list[Any]]:
        """Return the parsed rows and the new classes in `y`, or raise `InputError`."""
        new_labels = self.label_encoder.find_new_classes(y, self.limits.classes)
        self._check_feature_limit(len(rows.names) + len(rows.sparse_names))
        used_capacity = max(len(self.features), len(self.columns.indices))
        parsed = self.columns.parse_rows(rows, max(self.limits.features - used_capacity, 0), self.has_fixed_features)
        extra_vector_features = sum(matrix.shape[1] - 1 for _, matrix in parsed.vectors.values())
        self._check_feature_limit(len(rows.non_numeric_columns) + extra_vector_features)
        changes_schema = parsed.new_columns or parsed.updated_types or new_labels
        if self.has_fixed_features and validate_feature_count and changes_schema:
            updated_schema = self.copy()
            updated_schema._add_columns_and_features(parsed)
            validate_feature_count(len(updated_schema.features))
        return parsed, new_labels

    def _check_feature_limit(self, feature_count: int) -> None:
        if feature_count > self.limits.features:
            raise LimitError(
                f"the batch has more than {self.limits.features} features: "
                "check that feature names are not ids, or raise the limit on features"
            )

    def _add_columns_and_features(self, parsed: ParsedBatch) -> Array | None:
        """Register new columns, types and features. Return the batch's tokens, or None if new features outdate them."""
        columns = self.columns
        features = self.features
        has_column_changes = bool(parsed.new_columns or parsed.updated_types)
        has_changed_kind = any(
            name in columns.indices and not column_type.has_same_features(columns.get_column_type(name))
            for name, column_type in parsed.updated_types.items()
        )
        if has_column_changes:
            columns.add_columns(parsed)
        if has_changed_kind:
            features.rebuild_metadata(columns)
        elif has_column_changes:
            features.update_aggregated_columns(columns)
        new_features = list(dict.fromkeys(feature_extraction.iter_new_numeric_features(parsed, columns, features)))
        tokens = extract_tokens(parsed, columns, features)
        if not self.has_fixed_features:
            new_features += feature_extraction.iter_new_cycle_features(parsed, columns, features)
        if len(tokens) and not (self.has_fixed_features and columns.presence.row_count):
            capacity = self.limits.features - len(features) - len(new_features)
            max_categories = self.limits.categories
            new_features += feature_extraction.iter_new_token_features(
                tokens, columns, features, self.target_encoder, max_categories, capacity, self.has_fixed_features
            )
        if new_features or has_column_changes:
            features.add_features(sorted(new_features, key=_get_feature_sort_key), columns)
        return None if new_features else tokens

    def _build_batch(self, parsed: ParsedBatch, tokens: Array | None = None) -> Batch:
        layout = self._get_dense_layout(parsed.numeric_rows.names)
        values = parsed.numeric_rows.values.T
        if parsed.vectors:
            if layout.feature_order is not None:
                values = values[layout.feature_order]
            feature_indices, values = feature_extraction.append_vector_features(
                layout.feature_indices, values, parsed, self.features
            )
            order = feature_indices.argsort()
            batch = Batch(feature_indices[order], values, order)
        else:
            batch = Batch(layout.feature_indices, values, layout.feature_order)
        batch.sparse_entries = feature_extraction.extract_sparse_entries(parsed, self.features)
        batch.tokens = extract_tokens(parsed, self.columns, self.features) if tokens is None else tokens
        return batch

    def _get_dense_layout(self, names: tuple[Hashable, ...]) -> _DenseLayout:
        """Return the layout of these columns. The last one is cached."""
        layout = self._layout
        if layout.version == self.features.version and (layout.names is names or layout.names == names):
            return layout
        require_unique_names(names)
        feature_indices = self.features.find_indices(names)
        if self.columns.column_types or self.columns.declared_kinds:
            feature_indices[[not self.columns.is_plain_numeric(name) for name in names]] = -1
        order = np.argsort(feature_indices)[np.count_nonzero(feature_indices < 0) :]
        is_identity = np.array_equal(order, np.arange(len(names)))
        layout = _DenseLayout(names, self.features.version, feature_indices[order], None if is_identity else order)
        self._layout = layout
        return layout

    # Blocks

    def iter_blocks(self, batch: Batch, max_rows: int) -> Iterator[Block]:
        return (self.build_block(batch, rows) for rows in batch.get_block_slices(max_rows))

    def build_block(self, batch: Batch, rows: slice, missingness: list[Missingness] | None = None) -> Block:
        """Return a slice of the batch for prediction. If `missingness` is a list, append its missing values."""
        block, _ = self.build_unmasked_block(batch, rows, missingness)
        return self.features.drop_excluded(block) if self.features.has_excluded else block

    def build_training_block(self, batch: Batch, rows: slice, y: Array, w: Array) -> Block:
        """Return a slice of the batch for training, and update the input statistics from it."""
        block, known_mask = self.build_unmasked_block(batch, rows)
        n_classes = len(self.label_encoder.classes)
        return update_input_statistics(
            self.target_encoder, self.columns.presence, self.features, block, known_mask, y, w, n_classes
        )

    def build_unmasked_block(
        self, batch: Batch, rows: slice, missingness: list[Missingness] | None = None
    ) -> tuple[Block, Array]:
        """Return a slice of the batch with its excluded features, and whether the model has seen each of its tokens."""
        block, sparse_entries = batch.slice_rows(rows)
        known_mask = _EMPTY_KNOWN_MASK
        if batch.has_sparse_data:
            dense_block = block._replace(values=block.values.astype(float, copy=False))
            n_classes = len(self.label_encoder.classes)
            block, known_mask = assemble_block(
                dense_block, rows.start, sparse_entries, self.features, self.target_encoder, n_classes
            )
        if missingness is not None:
            presence = self.columns.presence
            missingness.append(presence.compute_missingness(block, known_mask, self.features.presence_columns))
        return block, known_mask

    def count_missing(self, missingness: list[Missingness]) -> dict[Hashable, int]:
        """For each column that is normally present, return the number of rows in these blocks that lack it."""
        if not missingness:
            return {}
        block_counts = [block.present_counts for block in missingness]
        present_counts = block_counts[0] if len(block_counts) == 1 else np.sum(block_counts, 0)
        row_count = sum(len(block.missing_fractions) for block in missingness)
        return self.columns.presence.count_missing(self.columns.indices, present_counts, row_count)

    # Copies

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"features": self.features.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.features.restore_state(state["features"], self.columns)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layout": _NO_LAYOUT}  # a cache, which predicting also fills

    def copy(self) -> Schema:
        """Return an independent copy with an empty identifier detector. It shares only immutable objects."""
        mappings = self.columns.indices, self.columns.column_types, self.features.indices, self.label_encoder.indices
        replacements: dict[int, Any] = {id(mapping): mapping.copy() for mapping in mappings}
        replacements[id(self.identifier_detector)] = IdentifierDetector()
        return copy.deepcopy(self, replacements)


@kernel
def update_input_statistics(
    target_encoder: TargetEncoder,
    presence: ColumnPresence,
    features: FeatureRegistry,
    block: Block,
    known_mask: Array,
    y: Array,
    w: Array,
    n_classes: int,
) -> Block:
    """Update the target encodings and the column statistics, and return `block` without its excluded features.

    `block` was encoded before this update, so a row's target encoding never depends on its own label.
    """
    target_encoder.update_rates(block.tokens, y, w, n_classes)
    return presence.update_counts(block, known_mask, features)


def _decode_training_inputs(X: Any, y: Any, w: Any) -> tuple[Rows, list[Any], Array | None]:
    """Return the validated rows, labels and weights, without the rows of weight 0."""
    rows = Rows.from_input(X)
    labels = validate_labels(rows, y)
    weights = validate_sample_weights(rows, w)
    if weights is None or weights.all():
        return rows, labels, weights
    row_mask = weights > 0
    return rows.filter_rows(row_mask), list(itertools.compress(labels, row_mask)), weights[row_mask]


def _get_feature_sort_key(feature: Hashable) -> tuple[Any, str, int]:
    column, role, identifier = feature if isinstance(feature, DerivedFeature) else (feature, "", 0)
    return get_natural_sort_key(column), role, identifier
