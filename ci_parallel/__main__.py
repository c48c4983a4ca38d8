"""The process's entry point, which spares a short run some costs of the interpreter."""

import gc
import os
import signal
import sys


def main() -> None:
    # Until a command takes it over, Ctrl-C has nothing to clean up and should print no traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Neither imports nor results leave much garbage, so collecting often would only cost time.
    gc.set_threshold(50_000, 20, 100)
    from ci_parallel import cli

    try:
        cli.main(prog_name="ci-parallel")
    except SystemExit as stop:
        if not isinstance(code := stop.code, int):
            raise
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                code = code or 1
        # Every file is closed at this point, so skip the time that Python takes to free every
        # object.
        os._exit(code)


if __name__ == "__main__":
    main()
