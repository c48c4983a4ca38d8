"""`prompt` jobs: what all share, and the model APIs and A2A."""
