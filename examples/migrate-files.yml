# Sets an agent on each file, lets it repair what its check finds, and applies what passes together.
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
    tolerate: all
    steps:
      - {prompt: "{{ inputs.task }} {{ item }}.\n{{ round.feedback }}", resume: true}
      - run: mypy {{ item }}

  - id: land
    apply: {from: fix, check: pytest -q}
    tolerate: all
outputs:
  changed: "{{ step.land.changes.files }}"
  left-out: "{{ (step.fix.failed + step.land.failed) | map(attribute='item') }}"
