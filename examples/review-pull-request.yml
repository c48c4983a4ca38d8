# Has a model review each changed file, and posts its findings on their lines.
name: Review
inputs:
  base: {default: true, description: "What to compare with; true is the pull request's or the push's own base"}
runners:
  reviewer: {type: openai, url: "{{ env.MODEL_URL }}", model: "{{ env.MODEL }}", api_key_env: MODEL_KEY}
budget: {tokens: 500000}
steps:
  - id: review
    for_each: {diff: {base: "{{ inputs.base }}", exclude: ["**/*.lock"]}}
    max_parallel: 8
    tolerate: 10%
    failure_mode: continue_on_error
    prompt: {file: prompts/review.md}
    output_schema: findings

  - id: report
    findings: {from: review, comment: true, fail_on: error}
outputs:
  files: "{{ step.report.output | map(attribute='path') | unique }}"
