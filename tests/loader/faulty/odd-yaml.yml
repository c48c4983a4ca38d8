- <<: text
  [a]: b
  run: make
