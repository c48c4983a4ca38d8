# Asks two models each question of a CSV, and has a third judge the answers. Each model has its own gate.
defaults: {model: anthropic/claude-sonnet-4-5}
steps:
  - id: cases
    for_each: {matrix: {model: [openai/gpt-5-mini, anthropic/claude-haiku-4-5], row: {file: examples/questions.csv}}}
    tolerate: all
    steps:
      - {id: answer, model: "{{ item.model }}", prompt: "{{ item.row.question }}"}
      - prompt: "Is '{{ item.row.answer }}' the final answer of this text?\n{{ step.answer.response }}"
        output_schema: {type: object, required: [same], properties: {same: {type: boolean}}}
        assert: result.output.same
  - assert:
      - step.cases.by_axis.model['openai/gpt-5-mini'].pass_rate >= 0.6
      - step.cases.by_axis.model['anthropic/claude-haiku-4-5'].pass_rate >= 0.8
