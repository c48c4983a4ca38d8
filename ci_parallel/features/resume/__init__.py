"""`--resume` and `reuse`: answers that an earlier run stored are not paid for again."""
