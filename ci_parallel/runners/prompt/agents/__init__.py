"""The agent CLIs whose flags, sessions, errors and usage we know."""
