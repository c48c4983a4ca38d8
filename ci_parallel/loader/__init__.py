"""From YAML to a checked plan: positions, diagnostics, settings and schemas."""
