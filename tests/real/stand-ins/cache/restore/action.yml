name: Stands in for actions/cache/restore
description: Unpacks the latest archive in $STAND_IN_CACHE that matches.
inputs:
  path: {description: Unused.}
  key: {description: The archive's name.}
  restore-keys: {description: One prefix of names.}
  lookup-only: {description: Whether to unpack nothing.}
outputs:
  cache-matched-key:
    description: The name that was found.
    value: ${{ steps.find.outputs.key }}
runs:
  using: composite
  steps:
    - id: find
      shell: bash
      run: |
        key=$(ls -t "$STAND_IN_CACHE" | grep -m 1 "^${{ inputs.restore-keys || inputs.key }}" || true)
        echo "key=$key" >> "$GITHUB_OUTPUT"
        if [ -n "$key" ] && [ "${{ inputs.lookup-only }}" != true ]; then tar -xf "$STAND_IN_CACHE/$key"; fi
