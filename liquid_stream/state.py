"""Export and restore the learned state of a model's components as plain data."""

from typing import Any, ClassVar

import numpy as np


class Stateful:
    """A component whose learned state is the attributes named in `_saved_attributes`.

    The names are keys in the snapshot format: renaming one requires a migration.
    """

    _saved_attributes: ClassVar[tuple[str, ...]] = ()

    def get_state(self) -> dict[str, Any]:
        """Return the state as nested dicts and lists of arrays and JSON scalars. The arrays are not copied."""
        return {name: self._export_value(getattr(self, name)) for name in self._saved_attributes}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state` from a component that was constructed with the same parameters."""
        for name in self._saved_attributes:
            setattr(self, name, self._restore_value(getattr(self, name), state[name]))

    @classmethod
    def _export_value(cls, value: Any) -> Any:
        if isinstance(value, Stateful):
            return value.get_state()
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, np.ndarray) and value.dtype.names:
            # One array per field, so that the format does not depend on the record's memory layout.
            return {name: value[name] for name in value.dtype.names}
        if isinstance(value, list | tuple):
            return [cls._export_value(item) for item in value]
        return value

    @staticmethod
    def _restore_value(current: Any, saved: Any) -> Any:
        """Return the new value of an attribute. Components and random generators are restored in place."""
        if isinstance(current, Stateful):
            current.set_state(saved)
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = saved
        elif isinstance(current, np.ndarray) and current.dtype.names:
            field_names = current.dtype.names
            current = np.zeros(np.shape(saved[field_names[0]]), current.dtype)
            for name in field_names:
                current[name] = saved[name]
        elif isinstance(current, list | tuple) and current and isinstance(current[0], Stateful):
            for component, state in zip(current, saved, strict=True):
                component.set_state(state)
        else:
            return saved
        return current
