max_parallel: 8
max_parallel_ceiling: 64
steps:
  - run: make
    timout: 5m
    max_parallel: 2
    as: file
    model: large
    colour: red
  - http: https://example.com
    method: POST
  - foreach: [1]
    run: echo {{ item }}
