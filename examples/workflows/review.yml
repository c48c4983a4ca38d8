name: Review
on: pull_request
permissions: {contents: read}
jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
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
      - run: echo "$FINDINGS" | jq -r '.[] | "- " + .'
        env:
          FINDINGS: ${{ steps.review.outputs.findings }}
