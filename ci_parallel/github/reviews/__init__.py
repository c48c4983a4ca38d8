"""Posts findings as a review of a pull request."""
