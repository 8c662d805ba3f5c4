"""Thread usage: the CPU quota, a second worker thread and the BLAS thread limit."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import joblib
import threadpoolctl

MIN_PARALLEL_VALUES = 2**15
"""The number of input values from which a second thread saves more time than it takes to wake."""
_BLAS_LIMIT_LOCK = threading.Lock()
_blas_limit = contextlib.ExitStack()
_blas_limit_user_count = 0


def get_cpu_quota() -> int:
    """Return the number of cores that this process may use, given its container's quota and its CPU affinity."""
    return int(joblib.cpu_count())


@functools.cache
def _get_worker_executor(process_id: int) -> ThreadPoolExecutor | None:
    """Return the worker thread's executor, or None on one core. It is cached by process: a fork copies no threads."""
    return ThreadPoolExecutor(1, "liquid-stream") if get_cpu_quota() > 1 else None


def map_on_two_threads[Result](function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """Return `list(map(function, items))`, with the second half computed on the worker thread.

    The calling thread computes the second half too if the worker has not started it when the first half is done.
    """
    executor = _get_worker_executor(os.getpid())
    midpoint = len(items) // 2

    def map_second_half() -> list[Result]:
        return list(map(function, items[midpoint:]))

    future = None
    if executor and midpoint:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            future = executor.submit(map_second_half)
    try:
        first_results = list(map(function, items[:midpoint]))
    except BaseException:
        if future and not future.cancel():
            wait([future])  # the worker must not use the model after the caller has released its lock
        raise
    if future and not future.cancel():
        return first_results + future.result()
    return first_results + map_second_half()


@functools.cache
def _get_threadpool_controller() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit numpy's BLAS to one thread. Its pool ignores the CPU quota, and only slows operations on small matrices.

    The limit is global, so the first thread to enter sets it and the last to leave removes it.
    """
    global _blas_limit_user_count
    with _BLAS_LIMIT_LOCK:
        if not _blas_limit_user_count:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_limit_user_count += 1
    try:
        yield
    finally:
        with _BLAS_LIMIT_LOCK:
            _blas_limit_user_count -= 1
            if not _blas_limit_user_count:
                _blas_limit.close()
