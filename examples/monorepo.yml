# Builds and tests npm workspaces in dependency order, and only those that a change can affect.
name: Monorepo
steps:
  - id: find
    run: npm query .workspace
    quiet: true

  - id: packages
    for_each: "{{ step.find.output }}"
    min_items: 1
    key: "{{ item.name }}"
    # `to` has all its dependencies, of which only the workspaces are items.
    after: >-
      {{ item.to | map('replace', 'node_modules/', '')
         | select('in', step.find.output | map(attribute='name')) }}
    max_parallel: auto
    failure_mode: continue_on_error
    steps:
      - id: build
        run: npm run build --workspace {{ item.name }}
        cache:
          # Add all else that a build or a test reads, such as shared scripts.
          inputs:
            - "{{ item.location }}"
            - "!{{ item.location }}/{dist,node_modules}"
            - "*.{json,js,cjs,mjs}"
          outputs: "{{ item.location }}/dist"
      - id: test
        run: npm test --if-present --workspace {{ item.name }}
        # The key of `build` is a part of this one.
        cache: {inputs: "{{ item.location }}/package.json", outputs: []}
