name: CI
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}
jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      matrix: {python: ["3.11", "3.x"]}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: bash -c 'source scripts/environment && use_environment test,lint'
      - uses: ./host
        with:
          plan: .ci/checks.yml

  container:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - id: example
        uses: ./
        with:
          plan: examples/largest-files.yml
      - run: test "$TOTAL" -eq "$(cat ci_parallel/engine/*.py | wc -l)"
        env:
          TOTAL: ${{ steps.example.outputs.total-lines }}
