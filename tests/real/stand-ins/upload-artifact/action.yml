name: Stands in for actions/upload-artifact
description: Copies the files to $STAND_IN_ARTIFACTS, since the real action cannot be fetched offline.
inputs:
  name: {description: The artifact's name.}
  path: {description: One path on each line.}
  retention-days: {description: Unused.}
  include-hidden-files: {description: Unused.}
runs:
  using: composite
  steps:
    - shell: bash
      env:
        NAME: ${{ inputs.name }}
        FILES: ${{ inputs.path }}
      run: |
        mkdir "$STAND_IN_ARTIFACTS/$NAME"
        while read -r file; do [ ! -e "$file" ] || cp -r "$file" "$STAND_IN_ARTIFACTS/$NAME"; done <<< "$FILES"
