"""Benchmarks of any OpenAI-style server."""
