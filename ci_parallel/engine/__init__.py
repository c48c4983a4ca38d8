"""Order, limits, failure and retries. Knows no YAML, HTTP, GitHub or kind of job."""
