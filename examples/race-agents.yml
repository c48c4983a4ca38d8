# Three agents try the same task. The first whose change passes the tests wins, and the rest stop.
name: Race three agents
inputs:
  task: {default: Make the tests pass. Change no test.}
runners:
  claude: {type: claude-code, edit: true}
  codex: {type: codex, edit: true}
  gemini: {type: gemini-cli, edit: true}
steps:
  - id: race
    for_each: [claude, codex, gemini]
    first: 1
    worktree: {deny: tests}
    steps:
      - {prompt: "{{ inputs.task }}", runner: "{{ item }}", timeout: 30m}
      - run: pytest -q

  - apply: {from: race, check: pytest -q}
outputs:
  winner: "{{ step.race.completed[0].item }}"
