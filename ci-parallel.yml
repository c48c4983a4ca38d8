# This project's checks. `scripts/check` installs the tools and runs them: all, or as in `--only lint`.
name: Checks
inputs:
  pytest: {default: [], description: "Arguments for pytest. With none, the slow tests are left out."}
defaults: {failure_mode: continue_on_error}
steps:
  - id: checks
    parallel:
      - id: lint
        parallel:
          - {id: ruff, run: ruff check .}
          - {id: format, run: ruff format --check .}
          - {id: mypy, run: mypy}
          - {id: imports, run: lint-imports, quiet: true}
      - {id: tests, run: "scripts/test {{ inputs.pytest }}"}
