"""Run `liquid-stream` in a process that is forked from a fork server, which saves the seconds that its imports take."""

import multiprocessing
import os
import subprocess
import sys

from liquid_service.cli import main

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["tests.service.preload"])


def _run_main(arguments, environment, log_file):
    os.environ.clear()
    os.environ.update(environment)
    with log_file.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    sys.exit(main(arguments))


class ForkedCommand:
    """A running command, with the methods of `subprocess.Popen`. Its stdout and stderr are appended to `log_file`."""

    def __init__(self, arguments, environment, log_file):
        self.args = arguments
        self._process = FORK_CONTEXT.Process(target=_run_main, args=(arguments, environment, log_file))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
