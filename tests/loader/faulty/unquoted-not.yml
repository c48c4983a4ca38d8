- if: !cancelled()
  run: make
