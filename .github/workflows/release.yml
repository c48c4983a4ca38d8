name: Release
on: workflow_dispatch
permissions: {contents: write, packages: write}
concurrency: release
jobs:
  release:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0}
      - uses: ./
        with:
          plan: examples/largest-files.yml
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Publish
        env:
          TOKEN: ${{ github.token }}
          IMAGE: ${{ vars.IMAGE_REPOSITORY }}
        run: |
          : "${IMAGE:?set the repository variable IMAGE_REPOSITORY; see CONTRIBUTING.md}"
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          scripts/release publish "$IMAGE"
