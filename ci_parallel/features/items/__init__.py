"""Where the items of a `for_each` come from. They are read when the loop starts."""
