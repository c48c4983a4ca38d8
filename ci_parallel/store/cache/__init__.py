"""The task cache on disk."""
