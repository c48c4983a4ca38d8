"""`cache`: a job whose inputs have not changed is restored instead of run."""
