# Sums up each part of a long log, then each part of those notes, until they fit one prompt.
inputs: {log: {default: build.log}}
defaults: {model: anthropic/claude-sonnet-4-5, max_parallel: 8}
steps:
  - id: notes
    rounds: {max: 6, until: result.response | length <= 40000}
    steps:
      - for_each: {parts: {file: "{{ round.previous.file if round.index else inputs.log }}", max_chars: 40000}}
        min_items: 1
        prompt: "Say in at most 200 words what went wrong here, and quote each distinct error.\n{{ item }}"
  - prompt: "Write one report from these notes, with each distinct error.\n{{ step.notes.response }}"
    save_to: report.txt
