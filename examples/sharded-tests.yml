# Runs each test file as a job. With --shard, several machines share the files.
name: Tests
inputs:
  files: {default: "tests/**/test_*.py"}
steps:
  - id: tests
    for_each: {glob: "{{ inputs.files }}"}
    shard: true
    failure_mode: continue_on_error
    run: pytest -q {{ item }}
    timeout: 10m

  - id: report
    run: echo {{ step.tests.completed | length }} files passed
