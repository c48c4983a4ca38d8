# Has a model review each changed file, and merges the findings.
name: Review
inputs:
  base: {default: origin/main, description: The commit to compare with}
runners:
  reviewer:
    type: openai
    url: "{{ env.MODEL_URL }}"
    model: "{{ env.MODEL }}"
    api_key_env: MODEL_KEY
budget: {tokens: 500000}
steps:
  - id: changed
    run: git diff -z --name-only --diff-filter=d --ignore-submodules {{ inputs.base }}...HEAD

  - id: review
    for_each: "{{ step.changed.lines }}"
    as: file
    max_parallel: 8
    failure_mode: continue_on_error
    tolerate: 10%
    steps:
      - id: diff
        run: git --literal-pathspecs diff {{ inputs.base }}...HEAD -- {{ file }}
      - id: verdict
        if: "'@@ -' in step.diff.response and step.diff.response | length < 50000"  # not binary, not huge
        prompt: {file: prompts/review.md}
        output_schema:
          type: object
          required: [findings]
          properties:
            findings: {type: array, items: {type: string}}
outputs:
  findings: "{{ step.review.completed | selectattr('output') | map(attribute='output.findings') | flatten }}"
