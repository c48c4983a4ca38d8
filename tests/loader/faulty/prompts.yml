steps:
  - prompt: Hello
  - plan:
      runners: {ai: {type: command, command: [cat]}}
      steps:
        - {id: a, async: true, resume: true, prompt: One}
        - {id: b, async: true, resume: true, prompt: Two}
        - {action: join, depends_on: [a, b]}
        - prompt: {file: absent.md}
