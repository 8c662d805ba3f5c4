"""Exclusive access to a model. Kernels release the GIL and check no bounds, so they must never see a partial update."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

from ..errors import InconsistentModelError
from .interrupts import defer_signals, resume_signals


class ModelLock:
    """A model's reentrant lock, and whether its state is in the middle of an update.

    `is_updating` stays true if an exception escapes between `begin_update` and `end_update`.
    """

    __slots__ = ("is_updating", "mutex")

    def __init__(self) -> None:
        self.mutex: Any = threading.RLock()
        self.is_updating = False

    def begin_update(self) -> None:
        self.is_updating = True

    def end_update(self) -> None:
        self.is_updating = False


def synchronized[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a model's method with signals deferred and, unless the model is frozen, with its `_lock` held.

    The method raises `InconsistentModelError` if an earlier update did not finish.
    """

    @functools.wraps(method)
    def call_synchronized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lock = self._lock
        must_resume = False
        try:
            if self._frozen:
                must_resume = defer_signals()
                return method(self, *args, **kwargs)
            if lock.mutex._is_owned():  # a nested call, which may be part of an update
                return method(self, *args, **kwargs)
            with lock.mutex:  # acquired first, so that Ctrl-C can end the wait
                if lock.is_updating:
                    raise InconsistentModelError(
                        f"this {type(self).__name__} is partly updated, because an earlier call raised an exception in "
                        "the middle of an update; load a snapshot, or call clone() for an untrained model"
                    )
                must_resume = defer_signals()
                return method(self, *args, **kwargs)
        finally:
            if must_resume:
                resume_signals()

    return cast(Method, call_synchronized)
