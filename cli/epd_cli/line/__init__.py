"""Reads the command line of a server, as written for epd or for vLLM."""
