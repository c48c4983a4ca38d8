inputs: {size: {default: 5}}
steps:
  - {id: list, run: "echo list >> ../ran; seq {{ inputs.size }}"}
  - id: each
    for_each: "{{ step.list.lines }}"
    shard: true
    max_parallel: 2
    tolerate: 1
    run: echo {{ item }} | tee -a ../ran; [ {{ item }} != 4 ]
outputs:
  passed: "{{ step.each.completed | map(attribute='response') | list }}"
