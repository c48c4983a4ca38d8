runners:
  ai: {type: openai, url: "http://model.test/v1", model: m}
  agent: {type: command, command: [sh, agent.sh]}
steps:
  - id: work
    for_each: [a, b, c]
    shard: true
    steps:
      - {id: note, runner: ai, prompt: "Describe {{ item }}"}
      - {id: fix, worktree: true, runner: agent, prompt: "src/{{ item }}.txt 1\n"}
      - run: mkdir -p dist; echo built {{ item }} > dist/{{ item }}; chmod +x dist/{{ item }}
        artifacts: dist/{{ item }}
  - {id: land, apply: work}
  - {id: pack, run: "cat dist/*"}
