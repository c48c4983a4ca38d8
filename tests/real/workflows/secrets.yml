on: push
env:
  ONE: ${{ secrets.OF_WORKFLOW }}
  POSTGRES_PASSWORD: postgres
jobs:
  container:
    runs-on: ubuntu-latest
    env:
      TWO: db://${{ secrets.OF_JOB }}/app
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        env:
          THREE: ${{ secrets.OF_STEP }}
        with:
          inputs: |
            given: ${{ secrets.IN_INPUTS }}
          plan: |
            inputs: {given: }
            steps:
              - id: print
                run: |
                  echo $ONE $TWO $THREE {{ inputs.given }} ${{ secrets.IN_SCRIPT }} | tee kept.txt
                  echo $THREE | base64 >&2
                artifacts: kept.txt
              - id: plain
                run: echo "$POSTGRES_PASSWORD is postgres"
  host:
    runs-on: self-hosted
    env:
      TWO: db://${{ secrets.OF_JOB }}/app
    steps:
      - uses: actions/checkout@v7
      - uses: ./host
        env:
          THREE: ${{ secrets.OF_STEP }}
        with:
          run: |
            echo $ONE $TWO $THREE ${{ secrets.IN_SCRIPT }}
            echo "$POSTGRES_PASSWORD is postgres"
