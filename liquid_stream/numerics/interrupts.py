"""Defer Python's signal handlers, such as the one that raises KeyboardInterrupt, while a model is in use.

A handler can run between any two bytecodes of the main thread. That includes a kernel's callbacks, the gap between two
dependent updates, and numba's conversion of a kernel's result, which crashes if the handler raises.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]  # `signal` adds microseconds of enum conversion
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"
DEFERRED_SIGNALS: tuple[int, ...] = tuple(getattr(_signal, name) for name in _SIGNAL_NAMES if hasattr(_signal, name))
FORCE_INTERRUPT_SECONDS = 2.0
"""A second SIGINT is handled immediately if the first has been pending this long, so that a hung call can be ended."""

_is_deferring = False
_original_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_pending_since: dict[int, float] = {}


def _record_signal(signal_number: int, frame: FrameType | None) -> None:
    if _is_deferring:
        now = time.monotonic()
        pending_seconds = now - _pending_since.setdefault(signal_number, now)
        if signal_number != _signal.SIGINT or pending_seconds < FORCE_INTERRUPT_SECONDS:
            return
    _pending_since.pop(signal_number, None)
    _original_handlers[signal_number](signal_number, frame)


def defer_signals() -> bool:
    """Start deferring, and return whether the caller must call `resume_signals`.

    Return False in a nested call, and outside the main thread, where handlers never run.
    """
    global _is_deferring
    if _is_deferring or threading.get_ident() != threading.main_thread().ident:
        return False
    for signal_number in DEFERRED_SIGNALS:
        handler = _signal.getsignal(signal_number)
        if callable(handler) and handler is not _record_signal:
            _original_handlers[signal_number] = handler
            _signal.signal(signal_number, _record_signal)
    _is_deferring = True
    return True


def resume_signals() -> None:
    """Restore the original handlers, and run those of the pending signals."""
    global _is_deferring
    _is_deferring = False
    try:
        for signal_number, handler in _original_handlers.items():
            if _signal.getsignal(signal_number) is _record_signal:  # a handler may have installed another one
                _signal.signal(signal_number, handler)
    finally:
        if _pending_since:
            handle_pending_signals()


def handle_pending_signals() -> None:
    """Run the handlers of the pending signals, which may raise. Call it only where the model is consistent."""
    if _pending_since and threading.get_ident() == threading.main_thread().ident:
        signal_number = next(iter(_pending_since))
        del _pending_since[signal_number]
        try:
            _original_handlers[signal_number](signal_number, None)
        finally:
            handle_pending_signals()
