"""Starts a Python program by forking a server that has already imported the large libraries.

Importing them takes five seconds, which is about as long as a toy run does.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])


class Forked:
    """The part of `subprocess.Popen` that the tests use. `arguments` start with -m or -c."""

    def __init__(self, arguments, environment, log):
        self._child = _CONTEXT.Process(target=_run, args=(arguments, environment, str(log)))
        with mock.patch.dict(os.environ, PYTHONPATH=environment["PYTHONPATH"]):
            self._child.start()  # The first also starts the server, which needs that path.
        self.pid, self.kill = self._child.pid, self._child.kill

    def poll(self):
        return self._child.exitcode

    def wait(self, seconds):
        self._child.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked program", seconds)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(arguments, environment, log):
    import jax

    os.environ.clear()
    os.environ.update(environment)
    if devices := environment.get("JAX_NUM_CPU_DEVICES"):  # JAX read it when it was imported.
        jax.config.update("jax_num_cpu_devices", int(devices))
    with open(log, "ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    kind, program, *sys.argv[1:] = arguments
    try:
        if kind == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    finally:
        atexit._run_exitfuncs()  # Hosts take leave of each other there.
