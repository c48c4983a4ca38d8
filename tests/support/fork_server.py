"""Starts the command by forking a process that has imported it, which takes a fifth of the time.

Each run is still a process of its own, with its own environment, directory and streams.
"""

import asyncio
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
from contextlib import ExitStack, chdir
from functools import cache
from pathlib import Path

_LOCK = threading.Lock()
_WARM_UP_PLAN = """
runners: {ai: {type: openai, url: "http://127.0.0.1", model: any}}
steps:
  - {id: a, for_each: [1, 2, 3], run: "echo {{ item + 1 }}", env: {A: b}, timeout: 1m}
  - {if: step.a.output | length > 1, prompt: "{{ step.a.output }}", output_schema: {type: object}}
"""


def run(arguments, directory, env, stdin, timeout):
    """The exit code, stdout and stderr. The streams are files."""
    with _LOCK, ExitStack() as stack:
        server = _server()
        files = [stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(3)]
        Path(files[0].name).write_bytes(stdin)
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
    _warm_up()
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _warm_up():
    """What Python does only on first use would take a quarter of each fork's time."""
    from ci_parallel import cli, run_plan

    for name in ("run", "merge", "validate"):
        cli.main.commands[name].make_context(name, ["plan.yml"], resilient_parsing=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("plan.yml").write_text(_WARM_UP_PLAN)
        for _ in range(3):
            results = asyncio.run(run_plan("plan.yml", mock=True))
            assert results["status"] == "completed", results
    tempfile.tempdir = None  # each run has a TMPDIR of its own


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
