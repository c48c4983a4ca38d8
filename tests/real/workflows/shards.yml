on: push
jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      matrix: {number: [1, 2, 3]}
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          plan: plan.yml
          shard: ${{ matrix.number }}/3
