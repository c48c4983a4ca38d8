"""Snapshots, private checkouts and merges, made without writing to the user's repository."""
