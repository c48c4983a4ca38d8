# A model divides a goal into tasks. Each agent starts from the edits of the tasks that it needs.
inputs: {goal: {default: "Add a --json flag to the command, with tests and a section in the README"}}
defaults: {model: anthropic/claude-sonnet-4-5}
runners: {agent: {type: claude-code, edit: true}}
steps:
  - id: plan
    prompt: "Divide this into tasks, each with the names of the tasks that it needs: {{ inputs.goal }}"
    output_schema:
      type: array
      items:
        required: [name, task, needs]
        properties: {name: {type: string}, task: {type: string}, needs: {type: array, items: {type: string}, examples: [[]]}}
  - {id: work, for_each: "{{ step.plan.output }}", min_items: 1, key: "{{ item.name }}", after: "{{ item.needs }}",
     worktree: true, runner: agent, prompt: "{{ item.task }}"}
  - apply: {from: work, check: pytest -q}
