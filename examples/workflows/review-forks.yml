# Reviews pull requests from forks too. Their commits are only fetched and compared: none of their
# code is checked out or run. In a public repository, an administrator must first allow the event
# pull_request_target in the workflow execution protections of Actions.
name: Review forks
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
          plan: |
            budget: {tokens: 500000}
            steps:
              - id: review
                for_each: {diff: true}
                failure_mode: continue_on_error
                model: anthropic/claude-sonnet-4-5
                prompt: "Find the bugs in this change:\n{{ item.patch }}\nThe whole file:\n{{ item.content }}"
                output_schema: findings
              - findings: {from: review, comment: true, fail_on: error}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
