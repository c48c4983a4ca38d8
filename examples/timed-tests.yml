# Runs each test file as a job. After the shards, `merge` makes one JUnit report and one of coverage.
# If the machines have different paths, set `relative_files` in coverage's settings.
name: Tests
steps:
  - id: tests
    for_each: {glob: "tests/**/test_*.py"}
    shard: true
    failure_mode: continue_on_error
    env: {COVERAGE_FILE: "reports/{{ loop.index }}/coverage"}
    run: coverage run -m pytest -q --junitxml=reports/{{ loop.index }}/junit.xml {{ item }}
    artifacts: reports/{{ loop.index }}

  - id: report
    if: success() or failure()
    run: |
      for n in {{ step.tests.results | map(attribute='index') }}; do parts+=("reports/$n"); done
      junitparser merge "${parts[@]/%//junit.xml}" junit.xml
      coverage combine "${parts[@]/%//coverage}"
      coverage xml
      coverage report
    artifacts: [junit.xml, coverage.xml]
