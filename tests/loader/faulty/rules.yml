- run: make
  on_result:
    - {action: continue}
    - {contains: a, matches: b, action: continue}
    - {field: a, action: continue}
    - {matches: "(", action: abort}
    - {contains: "{{ item }}"}
