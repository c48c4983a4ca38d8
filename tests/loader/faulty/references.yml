inputs: {base: {default: main}}
steps:
  - {id: slow, async: true, run: make}
  - id: early
    run: |
      echo {{ step.slow.response }}
      echo {{ step.early.response }} {{ step.done.response }}
      echo {{ inputs.bsae }} {{ item }} {{ loop.index }} {{ inptus.base }}
  - id: checks
    parallel:
      - {id: lint, run: make, output_schema: {properties: {status: {type: string}}}}
      - {id: test, run: "echo {{ step.lint.response }} {{ step.checks.lint }}"}
  - {id: done, action: join, depends_on: [slow, checks]}
  - for_each: [1]
    run: echo {{ step.lint.response }} {{ loop.first }}
outputs:
  hidden: "{{ step.done.checks.lint.status }}"
  misspelt: "{{ step.checks.lnit.response }}"
  status: fine
