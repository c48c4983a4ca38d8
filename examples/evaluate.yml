# Tries two prompts with two models on each row of a CSV. Fails if a judge passes less than 80%.
runners:
  ai: {type: openai, url: "{{ env.MODEL_URL }}", model: "{{ env.MODEL }}", api_key_env: MODEL_KEY}
steps:
  - id: cases
    for_each:
      matrix:
        system: [Answer in one word., Think it through and then answer.]
        model: [small, large]
        row: {file: examples/questions.csv}
    tolerate: 20%
    failure_mode: continue_on_error
    steps:
      - {id: answer, model: "{{ item.model }}", system: "{{ item.system }}", prompt: "{{ item.row.question }}"}
      - prompt: "Is '{{ item.row.answer }}' the final answer of this text?\n{{ step.answer.response }}"
        output_schema: {type: object, required: [same], properties: {same: {type: boolean}}}
        assert: result.output.same
outputs:
  pass-rate: "{{ step.cases.completed | length / step.cases.results | length }}"
