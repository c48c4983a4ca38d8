"""Starts the command by forking a process that has imported it, which takes a fifth of the time.

Each run is still a process of its own, with its own environment, directory and streams.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import cache

_LOCK = threading.Lock()


def run(arguments, directory, env, timeout):
    """The exit code, stdout and stderr."""
    with _LOCK, ExitStack() as stack:
        server = _server()
        files = [stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(3)]
        request = [arguments, str(directory), env, [file.name for file in files]]
        server.stdin.write(json.dumps(request).encode() + b"\n")
        pid = int(server.stdout.readline())
        has_ended = False
        try:
            has_ended = select.select([server.stdout], [], [], timeout)[0]
        finally:
            if not has_ended:
                os.kill(pid, signal.SIGKILL)
            code = int(server.stdout.readline())
        assert has_ended, f"no end after {timeout} s: {files[2].read()[-3000:]}"
        return code, files[1].read(), files[2].read()


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    server = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Returns only in a child, with its request."""
    import ci_parallel

    for module in pkgutil.walk_packages(ci_parallel.__path__, "ci_parallel."):
        importlib.import_module(module.name)
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _become_the_command(arguments, directory, env, streams):
    for descriptor, path in enumerate(streams):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    importlib.import_module("ci_parallel.__main__").main()


if __name__ == "__main__":
    _become_the_command(*_serve())
