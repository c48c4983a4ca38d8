name: Monorepo
on: push
permissions: {contents: read}
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/cache/restore@v5
        with:
          path: .ci-parallel-cache
          key: tasks-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: tasks-
      - run: npm ci
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/monorepo.yml
      # Also after a failure, so that the packages that passed need not run again.
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: .ci-parallel-cache
          key: tasks-${{ github.run_id }}-${{ github.run_attempt }}
