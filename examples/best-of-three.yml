# An agent tries a task three times, and a model picks the best of the changes that pass the tests.
name: Best of three
inputs:
  task: {default: Make the tests pass. Change no test.}
runners:
  agent: {type: claude-code, edit: true}
defaults: {model: anthropic/claude-sonnet-4-5}
steps:
  - id: tries
    for_each: {range: 3}
    worktree: {deny: tests, require_changes: true}
    tolerate: 2
    steps:
      - {prompt: "{{ inputs.task }}", runner: agent}
      - run: pytest -q

  - id: pick
    prompt: |
      Which patch in this list best does the task "{{ inputs.task }}"? Count from 0.

      {{ step.tries.completed | map(attribute='changes.patch') }}
    output_schema:
      type: object
      required: [best, why]
      properties:
        best: {type: integer, minimum: 0}
        why: {type: string}

  - apply: {from: "{{ step.tries.completed[step.pick.best] }}", check: pytest -q}
outputs:
  why: "{{ step.pick.why }}"
