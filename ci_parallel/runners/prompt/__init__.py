"""`prompt` jobs: model APIs and agents."""
