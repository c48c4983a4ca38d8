# Deploys to a canary and then to three hosts at a time. After a failure, a signal or a timeout,
# it rolls back exactly the hosts that it has started on. The timeout is for each host, since one
# for the whole plan would also end a rollback that is running at that moment.
name: Rolling deploy
inputs:
  canary: {default: web-1}
  hosts: {default: hosts.txt, description: A file with one of the other hosts on each line}
defaults: {timeout: 10m}
steps:
  - id: canary
    for_each: "{{ [inputs.canary] }}"
    run: ./deploy {{ item }}

  - id: rest
    for_each: {file: "{{ inputs.hosts }}"}
    max_parallel: 3
    failure_mode: drain
    run: ./deploy {{ item }}

  - id: rollback
    if: failure() or cancelled()
    for_each: "{{ (step.canary.started + step.rest.started) | map(attribute='item') }}"
    max_parallel: 16
    failure_mode: continue_on_error
    run: ./rollback {{ item }}
