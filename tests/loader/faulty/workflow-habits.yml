on: push
inputs:
  base: {required: true}
steps:
  - uses: actions/checkout@v4
  - id: build
    needs: [setup]
    run: echo ${{ github.sha }}
    timeout-minutes: ${{ inputs.minutes }}
  - if: ${{ always() }}
    run: echo {{ secrets.TOKEN }}
  - if: success() && env.A == 'x'
    run: make
  - if: "!failure()"
    run: make
  - if: contains(env.A, 'x') or cancelled()
    run: make
  - for_each: {{ step.build.lines }}
    run: make
