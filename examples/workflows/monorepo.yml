# The action keeps the plan's cache between runs, so only what a push affects is built and tested.
name: Monorepo
on: push
permissions: {contents: read}
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: npm ci
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/monorepo.yml
