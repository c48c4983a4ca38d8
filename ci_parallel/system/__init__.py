"""Processes, files, HTTP, signals and redaction. Knows no plan."""
