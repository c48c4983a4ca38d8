"""Results, events, errors and values: data, with no I/O."""
