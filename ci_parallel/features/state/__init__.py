"""What the actions keep between jobs, attempts and runs, in artifacts and in GitHub's cache."""
