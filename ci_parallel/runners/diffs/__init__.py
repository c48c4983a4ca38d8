"""`for_each: {diff: …}`: which commits to compare, and their changes as items."""
