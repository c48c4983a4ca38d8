# Sets an agent on each file, lets it repair what its check finds, and applies the patches together.
# If a file fails, nothing is applied, and --resume starts only that file's agent again.
name: Migrate files
inputs:
  files: {default: "src/**/*.py"}
  task: {default: Add type hints to}
runners:
  agent: {type: claude-code, edit: true}
budget: {usd: 20}
steps:
  - id: fix
    for_each: {glob: "{{ inputs.files }}"}
    worktree: {allow: "{{ item }}"}
    rounds: 3
    failure_mode: continue_on_error
    steps:
      - {prompt: "{{ inputs.task }} {{ item }}.\n{{ round.feedback }}", resume: true}
      - run: mypy --disallow-untyped-defs --follow-imports=silent {{ item }}

  - id: land
    apply: {from: fix, check: pytest -q}
    assert: {that: "result.changes.files != []", message: No agent changed a file}
outputs:
  changed: "{{ step.land.changes.files }}"
