"""`output_schema`: checking a response against a JSON Schema, in bounded time."""
