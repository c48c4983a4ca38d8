"""`worktree` and `apply`: jobs edit private checkouts, and their patches are merged."""
