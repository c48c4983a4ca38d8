# Translates a directory of pages. With --resume, a second run pays only for new and failed pages.
name: Translate
inputs:
  pages: {default: "pages/**/*.md"}
  language: {default: French}
runners:
  translator:
    type: anthropic
    url: "{{ env.MODEL_URL }}"
    model: "{{ env.MODEL }}"
    api_key_env: MODEL_KEY
    stream: true
    requests_per_minute: 600
    price: {input: 3, output: 15}  # USD per million tokens: put in your model's
budget: {usd: 50}
steps:
  - id: translate
    for_each: {glob: "{{ inputs.pages }}"}
    as: page
    max_parallel: 16
    failure_mode: continue_on_error
    system: Translate the Markdown that you are given into {{ inputs.language }}. Reply with only that.
    prompt: "{{ page | read }}"
    max_tokens: 16000
    save_to: translated/{{ page }}
    artifacts: translated/{{ page }}
