# A linter and a model review the change. A second pass drops what the model only guessed.
defaults: {model: anthropic/claude-sonnet-4-5, failure_mode: continue_on_error}
steps:
  - id: review
    parallel:
      - {id: lint, run: ruff check --output-format sarif, output_schema: findings}
      - id: files
        for_each: {diff: true}
        steps:
          - {id: find, prompt: "Find the bugs in this change:\n{{ item.patch }}", output_schema: findings}
          - id: verify
            prompt: "Keep only the findings that are real.\n{{ step.find.output }}\n{{ item.content }}"
            output_schema: findings
  - findings: {from: [review.lint, review.files.verify], only: changed-lines, comment: true, fail_on: error}
