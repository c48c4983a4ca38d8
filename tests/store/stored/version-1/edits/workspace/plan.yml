runners:
  ai: {type: openai, url: "http://model.test/v1", model: m}
  agent: {type: command, command: [sh, agent.sh]}
  reader: {type: command, command: [sh, -c, 'echo reader >> "$CALLS"; cat']}
steps:
  - {id: survey, runner: reader, prompt: Look around, reuse: true}
  - {id: notes, for_each: [a, b], runner: ai, prompt: "Describe {{ item }}", max_tokens: 100}
  - id: fix
    for_each: {glob: "src/*.txt"}
    max_parallel: 1
    worktree: {allow: "{{ item }}"}
    rounds: 2
    steps:
      - {runner: agent, prompt: "{{ item }} {{ round.index }}\n"}
      - {id: verify, run: "grep done {{ item }}"}
  - {id: land, apply: {from: fix, check: "grep done src/c.txt"}}
  - run: '[ "$HANGS_AT" != end ] || { echo $$ > "$CALLS.pid"; sleep 600; }'
