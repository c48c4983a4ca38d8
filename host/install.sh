#!/usr/bin/env bash
# Installs this checkout into a private environment, and leaves the job's Python and PATH alone.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local candidate
  for candidate in python3 python3.{14,13,12,11} "${RUNNER_TOOL_CACHE:-}"/Python/3.*/*/bin/python3; do
    if "$candidate" -I -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "::error::ci-parallel needs Python 3.11 or later with venv; add actions/setup-python before it" >&2
  return 1
}

# One for each copy of the action, so that a second use in the same job installs nothing.
environment=${RUNNER_TEMP:-/tmp}/ci-parallel-$(printf %s "$root" | cksum | cut -d' ' -f1)
if [[ ! -e $environment/installed ]]; then
  python=$(find_python)
  "$python" -I "$root/host/install.py" "$environment"
  touch "$environment/installed"
fi
echo "python=$environment/bin/python" >>"$GITHUB_OUTPUT"
