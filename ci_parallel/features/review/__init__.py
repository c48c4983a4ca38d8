"""`for_each: {diff: …}` and `findings`: from a change to a review of it."""
