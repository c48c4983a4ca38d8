"""Templates in scripts: a value travels in a variable, and never becomes code."""
