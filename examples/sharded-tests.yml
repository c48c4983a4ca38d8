# Starts pytest once for each slot, on a batch of files. With --shard, several machines share the files.
name: Tests
steps:
  - id: tests
    for_each: {glob: "tests/**/{test_*,*_test}.py"}
    shard: true
    batch: auto
    run: pytest {{ item }} --junitxml=reports/{{ loop.index }}.xml
    junit: reports/{{ loop.index }}.xml
