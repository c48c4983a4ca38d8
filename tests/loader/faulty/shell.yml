- run: echo $(( {{ env.N }} + 1 ))
- run: |
    [[ {{ env.N }} -gt 3 ]]
- run: |
    cat <<'EOF'
    {{ env.N }}
    EOF
- shell: python
  run: print("{{ env.N }}")
- shell: fish
  run: echo
- shell: bash
  run: [make]
- run: "echo \0"
