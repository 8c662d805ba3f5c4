"""Small integers for the labels that the join stores."""

from liquid_service.errors import RejectedError
from liquid_service.messages import Label
from liquid_stream.parsing.hashing import canonicalize_category

MAX_LABEL_ENTRIES = 1 << 16
_ENTRIES_PER_CLASS = 10


class LabelTable:
    """Interns each distinct pair of a label and its `observe` flag.

    The variants of one class, such as "Late" and "late", have different label indices and one class index.
    """

    def __init__(self, max_classes: int) -> None:
        self.max_entries = min(MAX_LABEL_ENTRIES, _ENTRIES_PER_CLASS * max_classes)
        self._label_indices: dict[tuple[type, Label, bool], int] = {}
        self._class_indices: dict[str, int] = {}
        self.entries: list[tuple[Label, bool]] = []
        self.class_indices: list[int] = []
        """The class index of each entry. It is the label index of the class's first variant."""

    def has_label(self, label: Label) -> bool:
        return (type(label), label, False) in self._label_indices

    def intern_label(self, label: Label, observe: bool = False) -> int:
        """Return the label's index. Raise `RejectedError` if the distinct labels far exceed `max_classes`."""
        if (index := self._label_indices.get((type(label), label, observe))) is not None:
            return index
        if len(self.entries) >= self.max_entries:
            raise RejectedError(
                f"over {self.max_entries} different labels have arrived, among them {label!r}: "
                "check that the label is not an id or a quantity, or raise max_classes",
                "limit",
            )
        return self.add_entry(label, observe)

    def add_entry(self, label: Label, observe: bool) -> int:
        index = len(self.entries)
        self._label_indices[type(label), label, observe] = index
        self.entries.append((label, observe))
        self.class_indices.append(self._class_indices.setdefault(canonicalize_category(label), index))
        return index
