runners:
  agent: {type: command, command: [sh, -c, "echo agent >> ../ran; cat"]}
steps:
  - id: build
    reuse: true
    for_each: [one, two words]
    env: {MODE: fast}
    run: echo {{ item }} | tee -a ../ran; echo "n={{ loop.index }}" >> "$GITHUB_OUTPUT"
    save_to: out/{{ loop.index }}
  - {id: binary, reuse: true, run: "echo binary >> ../ran; printf '\\377\\n'", save_to: out/binary}
  - {id: page, reuse: true, http: "http://site.test/page?type=text%2Fcsv"}
  - {id: ask, reuse: true, prompt: What is this?}
