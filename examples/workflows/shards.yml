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
      - run: pip install pytest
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
      - uses: actions/download-artifact@v8
        with: {pattern: "ci-parallel-shard-*", path: shards}
      - uses: OWNER/ci-parallel@v2
        with:
          plan: examples/sharded-tests.yml
          merge: shards
