name: Stands in for actions/download-artifact
description: Copies from $STAND_IN_ARTIFACTS, since the real action cannot be fetched offline.
inputs:
  pattern: {description: Of the artifacts' names.}
  path: {description: Gets a directory for each.}
runs:
  using: composite
  steps:
    - shell: bash
      run: mkdir "${{ inputs.path }}" && cp -r "$STAND_IN_ARTIFACTS"/${{ inputs.pattern }} "${{ inputs.path }}"
