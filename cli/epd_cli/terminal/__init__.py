"""Clients for a terminal."""
