"""Where the items of a loop come from. These are read when the loop starts."""
