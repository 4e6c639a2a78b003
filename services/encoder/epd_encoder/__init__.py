"""The encoder service: tile batching and the embedding caches."""
