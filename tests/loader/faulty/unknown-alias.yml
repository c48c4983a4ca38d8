- for_each:
    glob: *md
  run: make
