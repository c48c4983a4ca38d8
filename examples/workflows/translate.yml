# Each night pays only for the pages that are new, changed or failed. The translations are in the artifact.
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
          MODEL_URL: ${{ vars.MODEL_URL }}
          MODEL: ${{ vars.MODEL }}
          MODEL_KEY: ${{ secrets.MODEL_KEY }}
