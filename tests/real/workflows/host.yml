on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v7
      - run: |
          mkdir tools
          printf '#!/bin/sh\necho "tool $*"\n' > tools/mine
          chmod +x tools/mine
          echo "$PWD/tools" >> "$GITHUB_PATH"
          echo "PYTHON_BEFORE=$(command -v python3)" >> "$GITHUB_ENV"
      - id: passing
        uses: ./host
        with:
          max-parallel: 3
          inputs: "tool-option: 3.10"
          plan: |
            inputs: {tool-option: }
            steps: [{id: a, run: "mine {{ inputs.tool-option }}; echo HANDED=on >> $GITHUB_ENV"}]
      - id: failing
        uses: ./host
        continue-on-error: true
        with:
          plan: "[{run: exit 1}]"
      - run: test "$PYTHON_BEFORE" = "$(command -v python3)" && echo "saw $SEEN $HANDED"
        env:
          SEEN: ${{ steps.passing.outputs.results }} ${{ steps.failing.outputs.error-code }}
