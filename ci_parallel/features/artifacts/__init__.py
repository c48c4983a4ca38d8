"""`artifacts`: files that a step keeps in the output directory."""
