# The host action, since the agent and the tests need the project's toolchain.
name: Migrate
on: workflow_dispatch
permissions: {contents: write, pull-requests: write}
jobs:
  migrate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}  # so that the agent cannot push
      - run: npm install -g @anthropic-ai/claude-code && pip install mypy pytest
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/migrate-files.yml
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - uses: peter-evans/create-pull-request@v7
        with:
          title: Add type hints
