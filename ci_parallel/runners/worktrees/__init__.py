"""`worktree` and `apply`, behind `core.worktrees.Worktrees`."""
