"""`--mock` and `--dry-run`: trying a plan without sending a prompt."""
