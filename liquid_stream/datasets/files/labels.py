"""Convert a file's label column to classes of one type, with one literal for each class."""

from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from liquid_stream.parsing.labels import (
    canonicalize_label,
    find_most_common_literals,
    is_missing_label,
    parse_label_literals,
)
from liquid_stream.parsing.literals import normalize_text


class LabelColumn:
    """The distinct literals in a label column, and their classes.

    Attributes
    ----------
    literal_counts
        The number of rows with each non-blank literal.
    class_by_literal
        The class of each literal, or None for a missing marker. Until `resolve_classes` is called it is empty, and
        every literal is a class.
    """

    def __init__(self) -> None:
        self.literal_counts: Counter[str] = Counter()
        self.class_by_literal: dict[str, Any] = {}

    @property
    def unlabelled_count(self) -> int:
        """The number of rows whose label is a missing marker."""
        return sum(self.literal_counts[literal] for literal, label in self.class_by_literal.items() if label is None)

    @property
    def classes(self) -> list[Any]:
        labels = dict.fromkeys(map(self._get_class, self.literal_counts))
        return [label for label in labels if label is not None]

    def scan_values(self, texts: pa.Array) -> None:
        values, counts = pc.value_counts(texts.drop_null()).flatten()
        for literal, count in zip(map(normalize_text, values.to_pylist()), counts.to_pylist(), strict=True):
            if literal:
                self.literal_counts[literal] += count

    def resolve_classes(self, is_unquoted: bool) -> list[tuple[str, str]]:
        """Assign a class to each literal. If `is_unquoted`, the classes may be booleans or numbers.

        Returns a (literal, class) pair for each string that was merged into a more common literal of its class.
        """
        typed_classes = parse_label_literals(self.literal_counts) if is_unquoted else {}
        if typed_classes:
            self.class_by_literal = dict.fromkeys(self.literal_counts) | typed_classes
            return []
        present_counts = Counter(
            {text: count for text, count in self.literal_counts.items() if not is_missing_label(text)}
        )
        most_common_literals = find_most_common_literals(present_counts)
        self.class_by_literal = {
            literal: most_common_literals[canonicalize_label(literal)] if literal in present_counts else None
            for literal, _ in self.literal_counts.most_common()
        }
        return [(literal, label) for literal, label in self.class_by_literal.items() if label not in (None, literal)]

    def convert_values(self, texts: pa.Array) -> pa.Array:
        """Convert a chunk's literals to classes. Blank strings and missing markers become null."""
        encoded = texts.dictionary_encode()
        literals = map(normalize_text, encoded.dictionary.to_pylist())
        labels = [self._get_class(literal) if literal else None for literal in literals]
        return pa.array(labels, pa.array(self.classes).type).take(encoded.indices)

    def _get_class(self, literal: str) -> Any:
        return self.class_by_literal.get(literal, literal)
