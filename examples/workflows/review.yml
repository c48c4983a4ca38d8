# The host action, since the linter is the project's own. A fork's pull request gets no key.
name: Review
on: pull_request
permissions: {contents: read, pull-requests: write}
concurrency:
  group: review-${{ github.event.pull_request.number }}
  cancel-in-progress: true
jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: pip install ruff
      - uses: OWNER/ci-parallel/host@v2
        with:
          plan: examples/review-pull-request.yml
        env:
          GITHUB_TOKEN: ${{ github.token }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
