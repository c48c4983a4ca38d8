name: Stands in for actions/cache/save
description: Writes an archive to $STAND_IN_CACHE, since the real action cannot be fetched offline.
inputs:
  path: {description: One path.}
  key: {description: The archive's name.}
runs:
  using: composite
  steps:
    - shell: bash
      run: tar -cf "$STAND_IN_CACHE/${{ inputs.key }}" "${{ inputs.path }}"
