- run: echo {{ item
- run: echo {{ 1 + }} done
- run: echo {{ env.A | uper }}
- run: echo {{ env.A env.B }}
- run: echo {{ env.A is nice }}
- if: "{{ env.A }} == 'x'"
  run: make
- if: failure
  run: make
