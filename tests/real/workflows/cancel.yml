on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v7
      - id: plan
        uses: ./host
        with:
          plan: |
            - run: echo finished
            - run: curl -s "$SERVICE/$$"; sleep 600
      - if: always()
        run: echo "saw ${{ steps.plan.outputs.status }}"
