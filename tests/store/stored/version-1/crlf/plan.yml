- id: fix
  worktree: true
  run: echo fix >> "$CALLS"; printf 'two\r\n' | tee -a old.bat > new.bat
- apply: fix
