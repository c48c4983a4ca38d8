# What the project's own workflow runs, through the project's own action.
name: Checks
steps:
  - id: checks
    failure_mode: continue_on_error
    env: {PATH: ".venv/bin:{{ env.PATH }}"}
    parallel:
      - {id: style, run: ruff check . && ruff format --check .}
      - {id: types, run: mypy}
      - {id: imports, run: lint-imports}
      - {id: tests, run: scripts/test -q, timeout: 20m}  # with an argument, the slow tests run too
