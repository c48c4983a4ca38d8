# Measures each file that matches, eight at a time, and names the longest. Needs no key or network.
name: Largest files
inputs:
  files: {default: "ci_parallel/engine/*.py", description: A glob}
steps:
  - id: measure
    for_each: {glob: "{{ inputs.files }}"}
    as: file
    max_parallel: 8
    run: |
      printf '{"lines": %d, "bytes": %d}' $(wc -l < {{ file }}) $(wc -c < {{ file }})
    output_schema:
      type: object
      required: [lines, bytes]

  - id: longest
    name: "{{ item.item }}"
    for_each: "{{ (step.measure.results | sort(attribute='output.lines', reverse=true))[:3] }}"
    max_parallel: 1
    run: echo {{ item.item }} has {{ item.output.lines }} lines
outputs:
  total-lines: "{{ step.measure.output | sum(attribute='lines') }}"
  longest: "{{ step.longest.output }}"
