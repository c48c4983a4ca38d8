- run: echo \{{ env.N }}
- run: |
    echo ${x{{ env.N }}}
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
