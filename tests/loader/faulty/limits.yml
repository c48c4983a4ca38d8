defaults: {max_parallel: 0}
runners:
  web: {type: http, max_parallel: 33, per-host: {max-parallel: many}}
steps:
  - {for_each: [1], max_concurrency: 0, run: make}
  - {for_each: {range: 10000000000}, run: make}
