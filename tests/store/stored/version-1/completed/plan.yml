runners:
  ai: {type: openai, url: "http://model.test/v1", model: m}
steps:
  - {id: first, prompt: one, system: Be brief.}
  - {id: each, for_each: [a, b], prompt: "{{ item }}", resume: true, max_tokens: 9, temperature: 0.5}
  - {id: shaped, prompt: two, output_schema: {type: object}}
