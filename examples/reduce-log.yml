# Sums up each part of a long log, then each part of those notes, until one report is left.
inputs: {log: {default: build.log}}
defaults: {model: anthropic/claude-sonnet-4-5, max_parallel: 8}
steps:
  - id: report
    rounds: {max: 6, until: result.notes.results | length <= 1}
    steps:
      - id: notes
        for_each: {parts: {file: "{{ 'report.txt' if round.index else inputs.log }}", max_chars: 40000}}
        prompt: "Say in at most 200 words what went wrong here, and quote each distinct error.\n{{ item }}"
        save_to: report.txt
