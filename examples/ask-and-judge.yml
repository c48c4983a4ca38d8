# Asks several models the same question, and has one judge the answers.
name: Ask and judge
inputs:
  question: {default: "When should a CI job be retried?"}
  models: {default: [openai/gpt-5-mini, anthropic/claude-haiku-4-5, gemini/gemini-2.5-flash]}
defaults: {model: anthropic/claude-sonnet-4-5}
steps:
  - id: answers
    for_each: "{{ inputs.models }}"
    tolerate: 1
    model: "{{ item }}"
    prompt: "{{ inputs.question }}"

  - id: judge
    prompt: |
      Which of these numbered answers to "{{ inputs.question }}" is best?

      {{ step.answers.response }}
    output_schema:
      type: object
      required: [best, why]
      properties:
        best: {type: integer, minimum: 0}
        why: {type: string}
outputs:
  model: "{{ step.answers.results[step.judge.best].item }}"
  answer: "{{ step.answers.results[step.judge.best].response }}"
