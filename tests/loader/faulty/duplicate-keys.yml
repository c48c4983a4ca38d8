- id: a
  run: make
  run: make test
- for_each: [1]
  run: make
  max_parallel: 2
  parallelism: 3
