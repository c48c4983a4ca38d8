# Starts a server, waits until it answers, and tests it. The server is stopped when the run ends.
name: Server and tests
inputs:
  port: {default: 8123}
env:
  SITE: http://127.0.0.1:{{ inputs.port }}
steps:
  - id: server
    run: python3 -m http.server {{ inputs.port }} --bind 127.0.0.1 --directory examples &

  - id: ready
    http: {url: "{{ env.SITE }}/", poll: {every: 200ms}}
    timeout: 30s

  - id: tests
    for_each: {glob: "tests/**/{test_*,*_test}.py"}
    failure_mode: continue_on_error
    run: pytest -q {{ item }}
    idle_timeout: 5m
    quiet: true
