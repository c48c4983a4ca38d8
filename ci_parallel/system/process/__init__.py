"""Child processes: starting them, reading their output, and making sure that they end."""
