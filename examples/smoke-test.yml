# Waits for a deployment, then fetches each path in a list, and reports every one that is broken.
name: Smoke test
inputs:
  site: {description: "Such as https://staging.example.com"}
  paths: {default: paths.txt, description: A file with one path on each line}
runners:
  site:
    type: http
    url: "{{ inputs.site }}"
    per_host: {max_parallel: 16}
defaults: {runner: site, max_parallel: 32}
steps:
  - id: ready
    http: {url: /health, poll: {every: 2s}}
    timeout: 5m

  - id: pages
    for_each: {file: "{{ inputs.paths }}"}
    failure_mode: continue_on_error
    http: "{{ item }}"
    timeout: 10s
outputs:
  broken: "{{ step.pages.failed | map(attribute='item') }}"
