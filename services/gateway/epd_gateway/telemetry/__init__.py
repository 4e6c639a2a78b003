"""Listens to what happens to a request, and makes its timeline, its metrics and its log lines."""
