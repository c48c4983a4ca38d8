"""`--shard`, `--timings` and `merge`: one run on several machines."""
