# act gives the token to `run` steps too, so the first of them can tell the test what it is.
on: push
jobs:
  container:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          run: env | curl -s --data-binary @- "$SERVICE/container-job"
  host:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v7
      - run: |
          env | curl -s --data-binary @- "$SERVICE/step"
          mkdir tools
          cat > tools/uv <<'END'
          #!/bin/bash
          env | curl -s --data-binary @- "$SERVICE/installer"
          PATH=${PATH#*:} exec uv "$@"
          END
          chmod +x tools/uv
          echo "$PWD/tools" >> "$GITHUB_PATH"
      - uses: ./host
        with:
          run: env | curl -s --data-binary @- "$SERVICE/host-job"
