"""Prompts to agent CLIs that run on this machine."""
