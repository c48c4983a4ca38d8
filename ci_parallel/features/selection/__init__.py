"""`--only` and `--failed`: runs of a part of a plan."""
