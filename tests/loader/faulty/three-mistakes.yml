steps:
  - id: a
    rnu: make
  - id: b
    run: make
    retries: often
  - run: echo {{ step.c.response }}
