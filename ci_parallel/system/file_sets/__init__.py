"""The files that globs stand for: finding, hashing, removing and writing them. All of it blocks."""
