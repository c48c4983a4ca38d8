steps:
  - {id: answer, run: echo an answer, reuse: true}
  - id: build
    run: cp kept.yml built.txt
    cache: {inputs: kept.yml, outputs: built.txt}
  - id: items
    for_each: [good, bad]
    tolerate: 1
    run: test {{ item }} = good
outputs:
  built: "{{ 'built.txt' | read | length }}"
