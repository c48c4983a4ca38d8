"""The HTTP client. Only `transport` imports aiohttp."""
