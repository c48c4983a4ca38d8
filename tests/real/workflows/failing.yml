on: push
jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {leg: [1, 2]}
    steps:
      - uses: actions/checkout@v7
      - id: hostile
        uses: ./
        with:
          plan: '[{http: "{{ env.SERVICE }}"}]'
      - id: failing
        uses: ./
        with:
          failure-mode: continue_on_error
          max-parallel-ceiling: 40
          set: a.max-parallel=40
          inputs: "exit-code: 3"
          plan: |
            inputs: {exit-code: }
            steps: [{id: a, for_each: [1, 2], run: "exit {{ inputs.exit-code }}"}]
      - if: always()
        run: echo "saw $SEEN"
        env:
          SEEN: ${{ steps.hostile.outputs.status }} ${{ steps.failing.outcome }} ${{ steps.failing.outputs.failed }}
