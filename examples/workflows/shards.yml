# The shards are balanced by the last run's times. "Re-run failed jobs" runs only the batches that failed.
name: Sharded tests
on: push
permissions: {contents: read}
jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {number: [1, 2, 3]}
    steps:
      - uses: actions/checkout@v7
      - run: pip install -e . pytest
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/sharded-tests.yml
          shard: ${{ matrix.number }}/3

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/sharded-tests.yml
          merge: true
