name: Review
on: pull_request
permissions: {contents: read}
jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0, persist-credentials: false}
      - id: review
        uses: OWNER/ci-parallel@v1
        with:
          plan: examples/review-pull-request.yml
          inputs: base=${{ github.event.pull_request.base.sha }}
        env:
          MODEL_URL: ${{ vars.MODEL_URL }}
          MODEL: ${{ vars.MODEL }}
          MODEL_KEY: ${{ secrets.MODEL_KEY }}
      # Not to the log, where the runner would obey any workflow command in the model's text.
      - run: jq -r '.[] | "- " + .' <<< "$FINDINGS" >> "$GITHUB_STEP_SUMMARY"
        env:
          FINDINGS: ${{ steps.review.outputs.findings }}
