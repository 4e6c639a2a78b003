"""Speculation that changes no bit. docs/speculation.md says how it works."""
