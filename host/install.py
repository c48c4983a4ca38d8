"""Installs this checkout into a new environment: with uv if it can be had, and else with pip.

The package is plain Python, so it is copied and not built. Only the standard library is used here.
"""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV_VERSION = "0.13.15"
# The list is complete, so nothing has to be resolved. A build would take minutes, and compilers.
REQUIREMENTS = [
    "--no-deps",
    "--only-binary",
    ":all:",
    "--requirement",
    str(ROOT / "constraints.txt"),
]
PIP = ["-I", "-m", "pip"]
INSTALL = ["install", "--quiet", "--disable-pip-version-check"]

# uv reads none of pip's settings. Each is handed on unless the user has set uv's own.
UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "find-links": "UV_FIND_LINKS",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


def output_of(
    command: list[str], cwd: Path | None = None, env: dict[str, str] | None = None
) -> str | None:
    """None if it fails, since there is another way to do everything that it is used for."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    except OSError:
        return None
    return None if done.returncode else done.stdout


def find_uv(environment: Path) -> str | None:
    if present := shutil.which("uv"):
        return present
    target = environment / "uv"
    wanted = ["--no-deps", "--no-compile", "--only-binary", ":all:", f"uv=={UV_VERSION}"]
    fetched = output_of([sys.executable, *PIP, *INSTALL, "--target", str(target), *wanted])
    return None if fetched is None else str(target / "bin/uv")


def pip_settings() -> dict[str, str]:
    """From pip's files and its variables, with pip's precedence."""
    listed = output_of([sys.executable, *PIP, "config", "list"]) or ""
    pairs = [line.partition("=")[::2] for line in listed.splitlines()]
    settings = {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.")
        for name, value in pairs
        if name.startswith(section)
    }
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            settings[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return settings


def install_with_uv(uv: str, environment: Path, settings: dict[str, str]) -> bool:
    variables = {
        variable: ("," if name == "find-links" else " ").join(settings[name].split())
        for name, variable in UV_VARIABLES.items()
        if name in settings
    } | dict(os.environ)
    bundles = (os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    if certificates := settings.get("cert") or next(filter(None, bundles), None):
        variables["SSL_CERT_FILE"] = certificates
    # As pip does: the system's CA certificates, and every index for every package.
    variables.setdefault("UV_NATIVE_TLS", "true")
    variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
    has_no_index = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    command = [uv, "pip", "install", "--python", str(environment / "bin/python"), *REQUIREMENTS]
    # In the environment, so that the settings of the user's own project do not apply.
    return output_of(command + ["--no-index"] * has_no_index, environment, variables) is not None


def install_with_pip(environment: Path) -> None:
    python = str(environment / "bin/python")
    # The pip that is there saves the seconds that it takes to put one into the environment.
    pip = [sys.executable, *PIP, "--python", python]
    if output_of([*pip, "--version"]) is None:
        venv.create(environment, symlinks=True, with_pip=True)
        pip = [python, *PIP]
    command = [*pip, *INSTALL, "--no-compile", *REQUIREMENTS]
    if subprocess.run(command).returncode:
        sys.exit("Neither uv nor pip could install the wheels that ci-parallel needs.")


def copy_package(environment: Path) -> None:
    packages = sysconfig.get_path("purelib", "venv", {"base": str(environment)})
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "ci_parallel", Path(packages, "ci_parallel"), ignore=ignored)


def main(environment: Path) -> None:
    venv.create(environment, clear=True, symlinks=True)
    with ThreadPoolExecutor() as pool:
        uv, settings = pool.submit(find_uv, environment), pool.submit(pip_settings)
        copy_package(environment)
    if (program := uv.result()) and install_with_uv(program, environment, settings.result()):
        print("Installed ci-parallel with uv")
    else:
        install_with_pip(environment)
        print("Installed ci-parallel with pip")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
