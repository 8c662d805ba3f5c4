"""A `liquid-stream` executable for shell scripts, which runs each command in a process from the fork server."""

import json
import os
import socket
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from socketserver import BaseRequestHandler, UnixStreamServer

from liquid_service.cli import main
from tests.service.forked_command import FORK_CONTEXT

_CLIENT_SOURCE = """#!{python} -IS
import json, os, signal, socket, sys

connection = socket.socket(socket.AF_UNIX)
connection.connect({address!r})
socket.send_fds(connection, [b"-"], [0, 1, 2])
stream = connection.makefile("rw")
print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]), file=stream, flush=True)
pid = int(stream.readline())
for signal_number in signal.SIGINT, signal.SIGTERM:
    signal.signal(signal_number, lambda number, _: os.kill(pid, number))
sys.exit(int(stream.readline() or 1))  # there is no exit status after an uncaught exception
"""


def _run_client_command(connection):
    """Run a command with the client's standard streams, environment and directory, and send its exit status."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    for target_descriptor, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target_descriptor)
    sys.stdin = os.fdopen(0)  # multiprocessing has replaced it with /dev/null
    stream = connection.makefile("rw")
    arguments, environment, working_directory = json.loads(stream.readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    print(os.getpid(), file=stream, flush=True)
    try:
        exit_status = main(arguments)
    except SystemExit as error:
        exit_status = error.code
    sys.stdout.flush()
    print(exit_status, file=stream, flush=True)


class _CommandServer(UnixStreamServer):
    """Starts a process for each connection, and kills those that remain when it is closed."""

    def __init__(self, address):
        self._processes = []
        super().__init__(address, BaseRequestHandler)

    def process_request(self, request, _):
        with request:
            process = FORK_CONTEXT.Process(target=_run_client_command, args=(request,))
            process.start()
        self._processes.append(process)

    def server_close(self):
        super().server_close()
        for process in self._processes:
            process.kill()
            process.join()


@contextmanager
def create_forked_executable():
    """Yield a directory for PATH that contains the executable."""
    with tempfile.TemporaryDirectory() as directory:
        address = os.fspath(Path(directory, "socket"))
        executable = Path(directory, "liquid-stream")
        executable.write_text(_CLIENT_SOURCE.format(python=sys.executable, address=address))
        executable.chmod(0o700)
        with _CommandServer(address) as server:
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            try:
                yield directory
            finally:
                server.shutdown()
