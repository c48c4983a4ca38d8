on: push
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          run: |
            touch a; until test -e c; do sleep 0.1; done; echo said-$((0 + 1))
            echo said-$((1 + 1))
            touch c; echo said-$((2 + 1))
      - uses: ./
        with:
          progress: live
          run: echo first-$((0 + 1)); until curl -sf "$SERVICE"; do sleep 0.2; done
