name: Timed shards
on: push
permissions: {contents: read}
jobs:
  # The timings are picked once. Every shard, and every re-run of one, then divides the tests alike.
  timings:
    runs-on: ubuntu-latest
    outputs:
      key: ${{ steps.latest.outputs.cache-matched-key }}
    steps:
      - id: latest
        uses: actions/cache/restore@v5
        with: {path: merged/results.json, key: timings, restore-keys: timings-, lookup-only: true}

  shard:
    needs: timings
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {number: [1, 2, 3]}
    steps:
      - uses: actions/checkout@v7
      - if: needs.timings.outputs.key
        uses: actions/cache/restore@v5
        with:
          path: merged/results.json
          key: ${{ needs.timings.outputs.key }}
      - run: pip install pytest coverage
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/timed-tests.yml
          shard: ${{ matrix.number }}/3
          timings: merged/results.json

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with: {pattern: "ci-parallel-shard-*", path: shards}
      - run: pip install coverage junitparser
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/timed-tests.yml
          merge: shards
          output-dir: merged
      - uses: actions/cache/save@v5
        with:
          path: merged/results.json
          key: timings-${{ github.run_id }}-${{ github.run_attempt }}
