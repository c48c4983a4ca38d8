# Translates a tree of pages into two languages. With --resume, only the parts that changed are paid for.
defaults: {model: anthropic/claude-sonnet-4-5, failure_mode: continue_on_error, max_parallel: 16}
steps:
  - id: pages
    for_each: {matrix: {page: {glob: "docs/**/*.md"}, language: [French, German]}}
    as: task
    steps:
      - for_each: {parts: {file: "{{ task.page }}", max_chars: 6000}}
        system: Translate this Markdown into {{ task.language }}. Reply with only that.
        prompt: "{{ item }}"
        save_to: translated/{{ task.language }}/{{ task.page }}
        artifacts: translated/{{ task.language }}/{{ task.page }}
