budget: {usd: 5}
runners:
  ai: {type: openai, url: "https://example.com/v1", api_key: abc}
  agent: {type: a2a}
  typo: {type: opneai}
  untyped: {url: "https://example.com"}
steps:
  - {prompt: Hello, runner: ia}
  - {prompt: Hello, runner: ai}
  - {prompt: Hello, runner: agent, temperature: 0}
  - {run: make, runner: ai}
  - {prompt: Hello}
