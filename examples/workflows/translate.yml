# Each night pays only for the parts that are new, changed or failed. The translations are in the artifact.
name: Translate
on:
  schedule: [{cron: "0 2 * * *"}]
permissions: {contents: read}
jobs:
  translate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/ci-parallel@v2
        with:
          plan: examples/translate-pages.yml
          resume: true  # keeps the answers in GitHub's cache, which a fork's pull request can read
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
