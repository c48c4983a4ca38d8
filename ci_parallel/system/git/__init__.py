"""Asks git about the checkout, and makes snapshots, private checkouts, merges and commits."""
