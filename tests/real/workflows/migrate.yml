on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v7
      - uses: ./host
        with: {plan: plan.yml, upload-artifact: false}
      - run: |
          git status --short > "$KEPT/status"
          cp -r src shared.txt port-* "$KEPT"
