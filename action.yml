name: ci-parallel
description: Fan shell commands, HTTP calls and model prompts out under limits, and get one ordered result.
branding: {icon: git-branch, color: green}

inputs:
  plan:
    description: The path of a plan file, or the plan itself as YAML. By default ci-parallel.yml.
  run:
    description: In place of a plan, one command on each line. With for-each, one script for each item.
  for-each:
    description: The items for run, as lines or as a JSON list.
  only:
    description: The steps or items to run, one on each line, with what they wait for.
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
    description: true to reuse the answers of this step's last run, or the output directory of an earlier run.
  shard:
    description: I/N, to run one share of the items of the loops marked for sharding.
  merge:
    description: true to merge this workflow run's shards, or their directories, one glob on each line.
  timings:
    description: An earlier run's output directory or results.json, in place of the timings that the action keeps.
  cache-dir:
    description: Where jobs with cache are stored, in place of GitHub's cache.
  cache-size:
    description: The most that the cache may hold. By default 2G.
  no-cache:
    description: Whether to run every job, and store none.
  keep-state:
    description: Whether timings, the task cache and answers are kept in GitHub's cache.
    default: "true"
  mock:
    description: Whether to send no prompt, and answer each with a placeholder.
  progress:
    description: auto, plain, json, none, or live to show each job's lines as they come.
  matrix:
    description: What tells this use of the step from others. By default the job's matrix values.
    default: ${{ toJSON(matrix) }}

outputs:
  status:
    description: completed, failed or cancelled.
  error-code:
    description: Why the run failed; empty if it did not.
  results:
    description: JSON of each step's value, by id.
  outputs:
    description: JSON of the plan's outputs.
  failed:
    description: JSON list of the keys that failed.
  failed-items:
    description: JSON list of the loop items that failed or never finished. Empty if there is no complete list.
  counts:
    description: JSON of the number of jobs in each end state.
  usage:
    description: JSON of tokens and cost.
  spent:
    description: JSON of the tokens and cost of this run alone, without what was reused.
  reused-count:
    description: How many jobs were reused from an earlier run.
  flaky:
    description: JSON list of the keys that passed only on a retry.
  results-file:
    description: The path of results.json, relative to the workspace.
  turn-log:
    description: The path of turn-log.jsonl, relative to the workspace.
  artifact-name:
    description: The artifact's name.

runs:
  using: docker
  image: Dockerfile
