#!/usr/bin/env bash
# Usage: install.sh DIRECTORY
# Installs this checkout into a private environment there, and leaves the job's Python and PATH alone.
set -euo pipefail
environment=$1
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# All of PATH counts, since actions/setup-python puts the job's Python before the runner's own.
candidates() {
  type -ap python3 python3.{14,13,12,11} || true
  printf '%s\n' "${RUNNER_TOOL_CACHE:-}"/Python/3.*/*/bin/python3
}

# Prints the version of a Python that is new enough. Two of one version take the same wheels.
describe() {
  "$1" -I -c '
import ensurepip, platform, sys
if sys.version_info < (3, 11):
    sys.exit(1)
version = "%d.%d" % sys.version_info[:2] + sys.abiflags
print(platform.python_implementation(), version, "on", platform.machine())' 2>/dev/null
}

# There may be no wheels for a Python that is free-threaded, PyPy or very new.
install() {
  local python version tried=
  while IFS= read -r -u 3 python; do
    version=$(describe "$python") || continue
    [[ $tried != *", $version"* ]] || continue
    if "$python" -I "$root/host/install.py" "$environment"; then
      return
    fi
    echo "ci-parallel could not be installed for $version; looking for another Python" >&2
    tried+=", $version"
  done 3< <(candidates)
  if [[ -z $tried ]]; then
    echo "::error::ci-parallel needs Python 3.11 or later with venv; add actions/setup-python before it" >&2
  else
    echo "::error::ci-parallel could not install its dependencies for${tried#,}; pip says why above." \
      "If there are no wheels for that Python, add actions/setup-python with python-version 3.13 and" \
      "update-environment false. Otherwise check that the runner can reach pip's index." >&2
  fi
  return 1
}

if [[ ! -e $environment/installed ]]; then
  install
  touch "$environment/installed"
fi
