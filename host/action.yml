name: ci-parallel (host)
description: ci-parallel on the runner itself, with its toolchain and its localhost.
branding: {icon: git-branch, color: green}

inputs:
  plan:
    description: The path of a plan file, or the plan itself as YAML.
  run:
    description: In place of a plan, one command on each line. With for-each, one script for each item.
  for-each:
    description: The items for run, as lines or as a JSON list.
  inputs:
    description: Values for the plan's inputs, as YAML or as NAME=VALUE lines.
  set:
    description: Overrides, one PATH=VALUE on each line. They win over the plan.
  max-parallel:
    description: The limit of groups that have none, unless the plan's defaults set one.
  failure-mode:
    description: fail_fast, drain or continue_on_error, unless the plan's defaults set one.
  max-parallel-ceiling:
    description: Allows limits above 32, up to 1024.
  profile:
    description: A file of shared defaults and runners. By default .github/ci-parallel.yml.
  working-directory:
    description: The directory to run in. The other paths are relative to it.
  output-dir:
    description: Where results and logs go. By default a new directory under ci-parallel-results.
  upload-artifact:
    description: Whether to upload the output directory, also on failure.
    default: "true"
  artifact-name:
    description: By default a name that no other step, matrix leg or attempt has.
  retention-days:
    description: How long to keep the artifact. By default as the repository says.
  resume:
    description: The output directory of an earlier run, whose finished work is reused.
  shard:
    description: I/N, to run one share of the items of the loops marked for sharding.
  merge:
    description: The directories of shards to merge, one glob on each line.
  timings:
    description: An earlier run's output directory or results.json, to order items and pack shards by.
  cache-dir:
    description: Where jobs with cache are stored. By default .ci-parallel-cache.
  cache-size:
    description: The most that the cache may hold. By default 2G.
  no-cache:
    description: Whether to run every job, and store none.
  mock:
    description: Whether to send no prompt, and answer each with a placeholder.
  progress:
    description: auto, plain, json, none, or live to show each job's lines as they come.

outputs:
  status:
    description: completed, failed or cancelled.
    value: ${{ steps.run.outputs.status }}
  error-code:
    description: Why the run failed; empty if it did not.
    value: ${{ steps.run.outputs.error-code }}
  results:
    description: JSON of each step's value, by id.
    value: ${{ steps.run.outputs.results }}
  outputs:
    description: JSON of the plan's outputs.
    value: ${{ steps.run.outputs.outputs }}
  failed:
    description: JSON list of the keys that failed.
    value: ${{ steps.run.outputs.failed }}
  counts:
    description: JSON of the number of jobs in each end state.
    value: ${{ steps.run.outputs.counts }}
  usage:
    description: JSON of tokens and cost.
    value: ${{ steps.run.outputs.usage }}
  spent:
    description: JSON of the tokens and cost of this run alone, without what was reused.
    value: ${{ steps.run.outputs.spent }}
  reused-count:
    description: How many jobs were reused from an earlier run.
    value: ${{ steps.run.outputs.reused-count }}
  flaky:
    description: JSON list of the keys that passed only on a retry.
    value: ${{ steps.run.outputs.flaky }}
  results-file:
    description: The path of results.json, relative to the workspace.
    value: ${{ steps.run.outputs.results-file }}
  turn-log:
    description: The path of turn-log.jsonl, relative to the workspace.
    value: ${{ steps.run.outputs.turn-log }}
  artifact-name:
    description: The artifact's name.
    value: ${{ steps.run.outputs.artifact-name }}

runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/install.sh"

    - id: run
      shell: bash
      # With exec, a cancel's signal reaches ci-parallel and not a shell that would ignore it.
      # -I keeps the job's PYTHONPATH and working directory out of our imports.
      run: exec "$CI_PARALLEL_PYTHON" -I -m ci_parallel action --host
      env:
        CI_PARALLEL_PYTHON: ${{ steps.install.outputs.python }}
        INPUT_PLAN: ${{ inputs.plan }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_FOR_EACH: ${{ inputs.for-each }}
        INPUT_INPUTS: ${{ inputs.inputs }}
        INPUT_SET: ${{ inputs.set }}
        INPUT_MAX_PARALLEL: ${{ inputs.max-parallel }}
        INPUT_FAILURE_MODE: ${{ inputs.failure-mode }}
        INPUT_MAX_PARALLEL_CEILING: ${{ inputs.max-parallel-ceiling }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_OUTPUT_DIR: ${{ inputs.output-dir }}
        INPUT_UPLOAD_ARTIFACT: ${{ inputs.upload-artifact }}
        INPUT_ARTIFACT_NAME: ${{ inputs.artifact-name }}
        INPUT_RETENTION_DAYS: ${{ inputs.retention-days }}
        INPUT_RESUME: ${{ inputs.resume }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_MERGE: ${{ inputs.merge }}
        INPUT_TIMINGS: ${{ inputs.timings }}
        INPUT_CACHE_DIR: ${{ inputs.cache-dir }}
        INPUT_CACHE_SIZE: ${{ inputs.cache-size }}
        INPUT_NO_CACHE: ${{ inputs.no-cache }}
        INPUT_MOCK: ${{ inputs.mock }}
        INPUT_PROGRESS: ${{ inputs.progress }}

    - id: upload
      if: always() && steps.run.outputs.ci-parallel-upload
      # Pinned, because a policy that demands commit SHAs also covers the steps of a composite.
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      continue-on-error: true
      with:
        name: ${{ steps.run.outputs.artifact-name }}
        path: ${{ steps.run.outputs.ci-parallel-upload }}
        retention-days: ${{ inputs.retention-days }}
        include-hidden-files: true

    - if: always() && steps.upload.outcome == 'failure'
      shell: bash
      run: >-
        echo "::warning::the artifact was not uploaded. The files are in ${RESULTS%/*};
        upload that directory in a later step, and set upload-artifact to false"
      env:
        RESULTS: ${{ steps.run.outputs.results-file }}
