inputs:
  round: {description: Keeps the shards of the two rounds apart}
steps:
  - id: tests
    for_each: [slow.py, b.py, c.py, d.py, e.py, f.py, g.py, flaky.py]
    shard: true
    batch: auto
    max_parallel: 2
    run: python3 tests.py report-{{ loop.index }}.xml {{ item }}
    junit: report-{{ loop.index }}.xml
