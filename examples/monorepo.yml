# Builds and tests the packages that a change affects, with npm, pnpm, Yarn or Bun.
# On the default branch it takes all that the cache has no pass for, so a later push cannot hide a failure.
- id: packages
  for_each: {packages: {since: "{{ github.ref_name | default('') != github.event.repository.default_branch | default('main') }}"}}
  after: {step: build}
  working_directory: "{{ item.path }}"
  steps:
    - {id: build, if: "'build' in item.scripts", run: "{{ item.kind }} run build",
       cache: {inputs: "{{ item.files }}", outputs: "{{ item.path }}/dist"}}
    - {id: test, if: "item.affected and 'test' in item.scripts", run: "{{ item.kind }} run test",
       cache: {inputs: "{{ item.files }}", outputs: []}}
