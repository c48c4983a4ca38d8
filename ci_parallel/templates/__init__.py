"""The `{{ }}` language: parsing, evaluation, and how values reach a URL or a shell."""
