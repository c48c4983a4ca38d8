# Checks what one action keeps in GitHub's cache and artifacts. CI calls this twice, and the second
# round must find what the first one saved. GitHub can take minutes to show a new cache entry, so
# if only the second round fails, try a new run first.
name: State
on:
  workflow_call:
    inputs:
      action: {type: string, required: true}  # host or container
      round: {type: string, required: true}  # first or second
      fail-once: {type: boolean, default: false}
permissions: {contents: read}
env:
  # The working directory is a part of every key, so no other run or action shares this state.
  DIRECTORY: ${{ inputs.action }}-${{ github.run_id }}
jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {number: [1, 2]}
    env:
      FAIL_ONCE: ${{ inputs.fail-once }}
    steps:
      - uses: actions/checkout@v7
      - run: cp -r .github/state "$DIRECTORY"
      - if: inputs.action == 'host'
        uses: ./host
        with: &shard
          plan: shards.yml
          inputs: round=${{ inputs.round }}
          working-directory: ${{ env.DIRECTORY }}
          output-dir: out
          shard: ${{ matrix.number }}/2
      - if: inputs.action == 'container'
        uses: ./
        with: *shard
      - name: A re-run repeats only the batch that failed
        if: inputs.fail-once && matrix.number == 2
        working-directory: ${{ env.DIRECTORY }}
        shell: python
        run: |
          import json
          batches = json.load(open("out/results.json"))["steps"]["tests"]["results"]
          repeated = [batch["item"] for batch in batches if not batch.get("reused")]
          assert (len(batches), len(repeated)) == (2, 1) and "flaky.py" in repeated[0], batches

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: cp -r .github/state "$DIRECTORY"
      - if: inputs.action == 'host'
        uses: ./host
        with: &merge
          plan: shards.yml
          inputs: round=${{ inputs.round }}
          working-directory: ${{ env.DIRECTORY }}
          output-dir: out
          merge: true
      - if: inputs.action == 'container'
        uses: ./
        with: *merge
      - name: The report has every test once
        working-directory: ${{ env.DIRECTORY }}
        shell: python
        run: |
          from xml.etree.ElementTree import parse
          names = [case.get("name") for case in parse("out/junit.xml").iter("testcase")]
          assert len(names) == len(set(names)) == 8, names
      - name: The timings give the slow test a shard of its own
        if: inputs.round == 'second'
        working-directory: ${{ env.DIRECTORY }}
        shell: python
        run: |
          import json
          batches = json.load(open("out/results.json"))["steps"]["tests"]["results"]
          items = [batch["item"] for batch in batches]
          assert ["slow.py"] in items and len(items) == 3, items

  keep:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: {keep: [true, false]}
    steps:
      - uses: actions/checkout@v7
      - run: cp -r .github/state "$DIRECTORY"
      - id: host
        if: inputs.action == 'host'
        uses: ./host
        with: &keep
          plan: kept.yml
          working-directory: ${{ env.DIRECTORY }}
          output-dir: out
          keep-state: ${{ matrix.keep }}
          resume: ${{ matrix.keep }}
      - id: container
        if: inputs.action == 'container'
        uses: ./
        with: *keep
      - name: The failed items and the plan's own output are set
        env:
          OUTPUTS: ${{ toJSON(inputs.action == 'host' && steps.host.outputs || steps.container.outputs) }}
        shell: python
        run: |
          import json, os
          outputs = json.loads(os.environ["OUTPUTS"])
          assert json.loads(outputs["failed-items"]) == ["bad"], outputs
          assert int(outputs["built"]) == os.path.getsize(".github/state/kept.yml"), outputs
      - name: The answer and the task cache are kept, unless keep-state is false
        if: inputs.round == 'second'
        working-directory: ${{ env.DIRECTORY }}
        env:
          KEEP: ${{ matrix.keep }}
        shell: python
        run: |
          import json, os
          steps = json.load(open("out/results.json"))["steps"]
          kept = [steps["answer"].get("reused", False), steps["build"].get("cached", False)]
          assert kept == [os.environ["KEEP"] == "true"] * 2, steps
