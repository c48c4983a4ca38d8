on: push
jobs:
  scan:
    runs-on: ubuntu-latest
    outputs:
      sizes: ${{ steps.scan.outputs.sizes }}
    steps:
      - uses: actions/checkout@v7
      - run: chown -R 1234 .
      - id: scan
        uses: ./
        with:
          max-parallel: 2
          plan: |
            steps:
              - {id: files, run: git ls-files data && command -v curl jq > /dev/null}
              - id: sizes
                for_each: "{{ step.files.lines }}"
                max_parallel: 4
                http: {url: "{{ env.SERVICE }}/{{ item }}", body: "{{ item | read }}"}
            outputs:
              sizes: "{{ step.sizes.output }}"
      - run: test -z "$(find . -user root)" && test -s "$RESULTS"
        env:
          RESULTS: ${{ steps.scan.outputs.results-file }}

  check:
    needs: scan
    runs-on: ubuntu-latest
    strategy:
      matrix:
        file: ${{ fromJSON(needs.scan.outputs.sizes) }}
    steps:
      - run: test "$NAME" = "/data/$SIZE.txt" && echo "checked $NAME"
        env:
          NAME: ${{ matrix.file.name }}
          SIZE: ${{ matrix.file.size }}
