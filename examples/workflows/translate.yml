# Keeps the output directory in the cache, so that a re-run pays only for what failed or changed.
name: Translate
on:
  schedule: [{cron: "0 2 * * *"}]
permissions: {contents: read}
jobs:
  translate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/cache/restore@v5
        with:
          path: translation-run
          key: translation-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: translation-
      - uses: OWNER/ci-parallel@v2
        with:
          plan: examples/translate-pages.yml
          output-dir: translation-run
          resume: translation-run
        env:
          MODEL_URL: ${{ vars.MODEL_URL }}
          MODEL: ${{ vars.MODEL }}
          MODEL_KEY: ${{ secrets.MODEL_KEY }}
      # Plain actions/cache saves only after success, and a failed run is the one worth keeping.
      - if: always()
        uses: actions/cache/save@v5
        with:
          path: translation-run
          key: translation-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        with: {name: translated, path: translated}
