inputs: {needed: , wrong: text}
steps:
  - plan: sub-plans.yml
  - plan: absent.yml
  - plan: "{{ inputs.needed }}.yml"
  - plan: tab.yml
  - plan: {inputs: {name: }, steps: [{run: make}]}
  - plan: {inputs: {name: }, steps: [{run: make}]}
    with: {nmae: x}
