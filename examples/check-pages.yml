# Checks the status, the content and the latency of each page in a CSV.
name: Check pages
inputs:
  site: {description: "Such as https://staging.example.com"}
  pages: {default: examples/pages.csv}
runners:
  site: {type: http, url: "{{ inputs.site }}"}
steps:
  - id: pages
    for_each: {file: "{{ inputs.pages }}"}
    max_parallel: 16
    failure_mode: continue_on_error
    name: "{{ item.path }}"
    runner: site
    http: {url: "{{ item.path }}", expect_status: "{{ item.status }}"}
    assert:
      - item.text in result.response
      - {that: result.duration_ms < item.max_ms | int, message: Too slow}
outputs:
  broken: "{{ step.pages.failed | map(attribute='item.path') }}"
