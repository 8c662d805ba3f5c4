"""Helpers for running external programs and waiting for them."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
HTTP_CLIENT = httpx.Client(trust_env=False, timeout=120)
"""Shared, because each new client loads the CA certificates."""
_NON_EPHEMERAL_PORTS = range(20_000, 32_768)
_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 0.25
_port_reservations = []


def require_program(program):
    """Return the path of `program`. If it is not on PATH, skip the test, or fail it in CI."""
    path = shutil.which(program)
    if path is None:
        message = f"{program} is not on PATH"
        if os.environ.get("CI") == "true":
            pytest.fail(message)
        pytest.skip(message)
    return path


def run_command(*command, **options):
    """Run `command`, assert that it exits with status 0, and return its stdout."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


@contextmanager
def run_in_background(*command, **options):
    """Start `command` and yield its process. The whole process group is terminated on exit."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(30)


def find_free_port():
    """Return a loopback port that stays free while a server starts or restarts on it.

    The operating system assigns no port in this range by itself. A UDP socket reserves the number against other test
    processes until this one exits.
    """
    for port in _NON_EPHEMERAL_PORTS:
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _port_reservations.append(reservation)
            return port
    raise OSError(f"no port in {_NON_EPHEMERAL_PORTS} is free")


def wait_until(predicate, description, timeout_seconds=180, *, max_poll_seconds=_MAX_POLL_SECONDS):
    """Poll `predicate` and return its first truthy result. Raise `AssertionError` after `timeout_seconds`.

    The interval grows exponentially up to `max_poll_seconds`, so that polling takes little CPU time in a long wait.
    """
    deadline = time.monotonic() + timeout_seconds
    poll_seconds = _MIN_POLL_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(poll_seconds)
        poll_seconds = min(1.5 * poll_seconds, max_poll_seconds)
    return result


def wait_until_ready(process, url):
    """Wait until a GET of `url` returns status 200. Fail if `process` exits first."""

    def is_ready():
        assert process.poll() is None, f"{process.args} exited with {process.returncode}"
        with suppress(httpx.TransportError):
            return HTTP_CLIENT.get(url).status_code == 200

    wait_until(is_ready, url)
