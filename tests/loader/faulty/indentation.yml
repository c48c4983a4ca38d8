steps:
  - run: make
   id: a
