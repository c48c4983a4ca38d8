runners:
  ai: {type: openai, url: "http://model.test/v1", model: m}
steps:
  - {id: intro, prompt: hello, output_schema: {type: object}}
  - id: pages
    for_each: [a, b, café, last]
    max_parallel: 1
    steps:
      - {id: same, prompt: Pick a number}
      - {id: own, prompt: "{{ item }} {{ step.same.response }}"}
