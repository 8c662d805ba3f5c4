"""The HTTP API, as a Litestar application."""
