"""Copies of a model whose parts refer to each other, and which another thread may be updating."""

import copy
from typing import Any, Self

from river import base

from .locking import ModelLock, synchronized


class SynchronizedModel(base.Base):
    """A River estimator with a `ModelLock`. Each way to copy it gives one consistent model with a separate lock."""

    _frozen = False

    def __init__(self) -> None:
        self._lock = ModelLock()

    @synchronized
    def _copy_state(self, memo: dict[int, Any]) -> dict[str, Any]:
        """Deep-copy all attributes in one pass, which preserves the references between them."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"}, memo)

    def _create_view(self) -> Self:
        """Return a shallow copy, which shares this model's parts and its lock."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __getstate__(self) -> dict[str, Any]:
        return self._copy_state({})  # pickle reads the state after the lock is released

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock = ModelLock()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(self._copy_state(memo))
        return duplicate

    def __copy__(self) -> Self:
        """Only a frozen model can share its parts: learning updates some in place and replaces others."""
        return self._create_view() if self._frozen else copy.deepcopy(self)

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """Return an untrained model with the same parameters, except for `new_params`.

        With `include_attributes`, the clone keeps what was learned, and `new_params` can change only what `mutate` can.
        """
        if not include_attributes:
            return super().clone(new_params)
        current_params = self._get_params()
        changed_params = {
            name: value
            for name, value in (new_params or {}).items()
            if name not in current_params or value not in (current_params[name], getattr(self, name))
        }
        duplicate = copy.deepcopy(self)
        duplicate.mutate(copy.deepcopy(changed_params))
        return duplicate

    @synchronized
    def mutate(self, new_attrs: dict[str, Any]) -> None:
        """Change parameters in place. If a name or a value is invalid, nothing changes."""
        if immutable_names := new_attrs.keys() - self._mutable_attributes:
            raise ValueError(
                f"{min(immutable_names)!r} is not a mutable attribute of {type(self).__name__}; "
                f"a trained model can change only {', '.join(sorted(self._mutable_attributes))}"
            )
        if new_attrs:
            validated = self.clone(new_attrs)  # the constructor validates and normalizes the values
            self._set_params({name: getattr(validated, name) for name in new_attrs})

    def _set_params(self, params: dict[str, Any]) -> None:
        for name, value in params.items():
            setattr(self, name, value)
