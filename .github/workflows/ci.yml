name: CI
on:
  push: {branches: [main]}
  pull_request:
  workflow_dispatch:
    inputs:
      fail-once:
        description: Fail one test in the first attempt, to try "Re-run failed jobs"
        type: boolean
        default: true
permissions: {contents: read}
jobs:
  test:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.11", "3.x"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: bash -c 'source scripts/environment && use_environment test,lint'
      - run: echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - uses: ./host

  container:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - id: example
        uses: ./
        with:
          plan: examples/largest-files.yml
          artifact-name: example-container
      - run: test "$TOTAL" -eq "$(cat ci_parallel/engine/*.py | wc -l)"
        env:
          # The round trip keeps actionlint from rejecting an output that action.yml does not declare.
          TOTAL: ${{ fromJSON(toJSON(steps.example.outputs)).total-lines }}
      - uses: ./host
        with:
          plan: examples/largest-files.yml
          artifact-name: example-host

  arm:
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          plan: examples/largest-files.yml
      - uses: ./host
        with:
          plan: examples/largest-files.yml

  # A failed upload is only a warning, so this job checks that GitHub's own client can read both.
  artifacts:
    needs: container
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v8
        with: {pattern: example-*}
      - run: |
          for action in container host; do
            jq -e '.status == "completed"' "example-$action/results.json"
            test -s "example-$action/timeline.html"
          done

  save-state:
    strategy:
      fail-fast: false
      matrix: {action: [host, container]}
    uses: ./.github/workflows/state.yml
    with:
      action: ${{ matrix.action }}
      round: first
      fail-once: ${{ inputs.fail-once == true }}

  restore-state:
    needs: save-state
    strategy:
      fail-fast: false
      matrix: {action: [host, container]}
    uses: ./.github/workflows/state.yml
    with:
      action: ${{ matrix.action }}
      round: second
