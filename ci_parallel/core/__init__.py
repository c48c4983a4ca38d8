"""Plans, results, events, errors and templates: data, with no I/O."""
