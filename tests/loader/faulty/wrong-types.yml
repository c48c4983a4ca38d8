version: 2
secrets: TOKEN
env: {"A B": 1}
defaults: {failure_mode: failfast, timeout: 5 minutes, retries: -1}
steps:
  - just a string
  - id: has space
    async: yes
    run:
  - run: [make, [a]]
    tolerate: 120%
    timeout: "{{ env.TIMEOUT }}"
  - run: {echo: hi}
    continue-on-error: maybe
  - parallel: []
  - name: nothing
  - run: make
    http: https://example.com
