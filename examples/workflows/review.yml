# Reviews pull requests from forks too. The plan comes from the base branch, and the fork's commits
# are only fetched and compared: none of its code is checked out or run.
name: Review
on: pull_request_target
permissions: {contents: read, pull-requests: write}
concurrency:
  group: review-${{ github.event.pull_request.number }}
  cancel-in-progress: true
jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/ci-parallel@v2
        with:
          plan: examples/review-pull-request.yml
        env:
          GITHUB_TOKEN: ${{ github.token }}
          MODEL_URL: ${{ vars.MODEL_URL }}
          MODEL: ${{ vars.MODEL }}
          MODEL_KEY: ${{ secrets.MODEL_KEY }}
