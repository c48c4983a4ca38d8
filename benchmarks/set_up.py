"""The host action's installer, beside a plain install. No run finds anything in a cache."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Bench, Row, against

_ROOT = Path(__file__).parents[1]
_COLD = 'export RUNNER_TEMP=$(mktemp -d -p "$PWD") PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1'
# The settings that reach the package index.
_KEPT = ("PIP_", "UV_", "SSL_", "REQUESTS_CA_BUNDLE", "HTTPS_PROXY", "https_proxy")


def install(bench: Bench) -> Iterator[Row]:
    """Times each installer alone, and with a first run, which compiles what it has not."""
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_KEPT)]
    # This environment's Python is avoided, since its bin directory may hold a uv.
    settings.append(f"PATH={Path(sys.base_prefix, 'bin')}:{os.defpath}")
    run = " ".join(["-I -m ci_parallel", *bench.ours("first", [{"run": "true"}])[1:]])
    plain = (
        "python3 -m venv $RUNNER_TEMP/e; python=$RUNNER_TEMP/e/bin/python; "
        f"$python -m pip install -q -c {_ROOT}/constraints.txt {_ROOT}"
    )
    ours = f"bash {_ROOT}/host/install.sh $RUNNER_TEMP/e; python=$RUNNER_TEMP/e/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", bench.directory / "uv", "uv"],
        check=True,
    )
    scripts = {
        "`python -m venv` and `pip install`": plain,
        "the host action, fetching uv": ours,
        "the host action, with uv there": f"PATH={bench.directory}/uv/bin:$PATH; {ours}",
    }
    for ending, what in (("", "Installing"), (f"; $python {run}", "Installing, and a first run")):
        commands = [
            ["env", *settings, "bash", "-ec", f"{_COLD}; {script}{ending}"]
            for script in scripts.values()
        ]
        samples = bench._replace(rounds=min(3, bench.rounds)).race(*commands)
        for name, sample in zip(scripts, samples, strict=True):
            most = 0.25 if "action" in name and not ending else None
            yield against(f"{what}: {name}", sample.seconds, samples[0].seconds, most)
