"""`for_each: {packages: …}`: the members of a monorepo, and those that a change affects."""
